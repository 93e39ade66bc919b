import math

import pytest
import torch

from sagepatch.runtime import tensors
from sagepatch.runtime.saved_inputs import SavedInputs
from support.tensors import DEVICE


@pytest.mark.parametrize("on_host", [False, True])
def test_the_callers_own_objects_are_put_back(on_host):
    first, options = torch.ones(2, device=DEVICE), {"cache": {"end": 0}}
    streams, constant = [first], torch.ones(1, device=DEVICE).expand(3)
    saved = SavedInputs([streams, options, constant], on_host)
    streams[0] = streams[0].add_(1) * 2
    options["cache"]["end"], options["block"] = 5, 1
    assert not saved.drew_random_numbers()
    drawn = torch.rand(3, device=DEVICE)
    assert saved.drew_random_numbers()
    saved.restore()
    assert streams[0] is first and first.tolist() == [1, 1] and options == {"cache": {"end": 0}}
    assert torch.equal(torch.rand(3, device=DEVICE), drawn)


def test_results_are_compared_piece_by_piece(monkeypatch):
    monkeypatch.setattr(tensors, "PIECE", 7)
    x, fp8 = torch.randn(3, 50, 2, device=DEVICE), torch.ones(4, device=DEVICE).to(torch.float8_e4m3fn)
    expected, off = tensors.on_host([x, None, fp8]), x.clone()
    off[2, 49, 1] += 1
    assert tensors.distance([off, None, fp8], expected) == pytest.approx(1 / x.norm().item(), rel=1e-4)
    assert tensors.are_equal(fp8, expected[1]) and not tensors.are_equal(off, expected[0])
    off[0, 0, 0] = torch.nan
    assert tensors.distance([off, fp8], expected) == math.inf and tensors.distance(off, off.cpu()) == 0
