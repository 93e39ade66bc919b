"""A graph's own check. LTX-2's blocks add to their inputs in place, so their graphs return nothing."""

import contextlib

import pytest
import torch

from sagepatch.compile_patches.checked_graph import checked_once


class Caller:
    rehearsal = retry = contextlib.nullcontext
    stamps = list

    def __init__(self):
        self.differences = []
        self.failed_check = self.differences.append


def adding(factor):
    def graph(x, y):
        x.add_(y.float(), alpha=factor)
        return ()

    return graph


@pytest.mark.parametrize(("factor", "differences"), [(1, []), (2, ["is 50% off"])])
def test_what_a_graph_writes_to_its_inputs_is_compared(factor, differences):
    caller, x, y = Caller(), torch.ones(4), torch.ones(4).to(torch.float8_e4m3fn)
    graph = checked_once(adding(factor), adding(1), lambda: caller)
    graph(x, y)
    graph(x, y)
    assert x.tolist() == [3] * 4 and caller.differences == differences
