"""A remembered kernel serves only arguments that Triton would have compiled it for."""

import types

import pytest
import torch

from sagepatch.attention.kernels import starter

DATA = torch.zeros(64, dtype=torch.float16)


def descriptor(base, *block_shape):
    return types.SimpleNamespace(base=base, block_shape=block_shape)


class Kernel:
    """Stands in for a GPU's: the interpreter compiles nothing that could be remembered."""

    def __init__(self):
        self.look_ups = 0

    def __getitem__(self, grid):
        self.look_ups += len(grid) == 1
        return lambda *arguments, **options: self


@pytest.mark.parametrize(
    ("first", "second", "look_ups"),
    [
        pytest.param(DATA, DATA[8:], 1, id="other data"),
        pytest.param(DATA, DATA[1:], 2, id="alignment"),
        pytest.param(DATA, DATA.bfloat16(), 2, id="dtype"),
        pytest.param(DATA, None, 2, id="no tensor"),
        pytest.param(16, 17, 2, id="number"),
        pytest.param(descriptor(DATA, 64, 128), descriptor(DATA.clone(), 64, 128), 1, id="other described data"),
        pytest.param(descriptor(DATA, 64, 128), descriptor(DATA, 128, 128), 2, id="tile"),
        pytest.param(descriptor(DATA, 64, 128), descriptor(DATA.char(), 64, 128), 2, id="described dtype"),
    ],
)
def test_triton_is_asked_again_when_it_might_compile_otherwise(monkeypatch, first, second, look_ups):
    monkeypatch.setattr(starter, "_compiled", {})
    monkeypatch.setattr(starter, "KNOWN_LAUNCHER", False)
    kernel = Kernel()
    for argument in (first, second):
        starter.start(kernel, 1, DATA, argument, num_warps=4)
    assert kernel.look_ups == look_ups
    starter.start(kernel, 1, DATA, second, num_warps=8)
    assert kernel.look_ups == look_ups + 1
