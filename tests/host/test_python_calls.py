"""How much Python the pack adds to a steady step. These count calls, and time nothing."""

import collections
import sys
from pathlib import Path

import comfy.ldm.common_dit
import pytest
import torch

from sagepatch.attention import site
from sagepatch.nodes.attention_patch import SagePatchAttention
from sagepatch.runtime import verdict
from support.host import SMALL, Fixture, compiled, patched
from support.planted import Planted

PACK = Path(__file__).parents[2]
NUMBERING = 3  # The calls that tell attention which block is running.
OURS = tuple(str(PACK / folder) for folder in ("runtime", "attention", "compile_patches", "nodes"))
# Only a graph that runs as traced calls these.
FUSED = (str(PACK / "compile_patches/fusible.py"), str(PACK / "nodes/host/written_out.py"))


def in_the_third_step(blocks, patch, dtype, monkeypatch):
    """Calls of our functions, by file and name."""
    monkeypatch.setitem(SMALL["wan"].config, "num_layers", blocks)
    wan, calls = Fixture("wan", dtype), collections.Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(OURS) and frame.f_code.co_filename not in FUSED:
            calls[Path(frame.f_code.co_filename).parent.name, frame.f_code.co_name] += 1

    try:
        wan.sample(patch(wan.model), steps=3, callback=lambda step, *_: sys.setprofile(count if step == 1 else None))
    finally:
        sys.setprofile(None)
    return calls


def in_each_block(patch, monkeypatch, dtype=torch.float32):
    """A block of Wan makes two attention calls."""
    two, one = (in_the_third_step(blocks, patch, dtype, monkeypatch) for blocks in (2, 1))
    return two - one


def test_an_attention_call_that_torchs_kernel_serves(monkeypatch):
    assert 0 < in_each_block(lambda model: patched(model, "native"), monkeypatch).total() <= 2 * 10 + NUMBERING


def test_an_attention_call_that_the_gpu_checks_and_mends(plant, monkeypatch):
    """Up to the kernels' own launchers, and between two comparisons."""
    plant(Planted())
    monkeypatch.setattr(site, "CHECK_INTERVAL", 10**6)
    calls = in_each_block(lambda model: patched(model, "planted"), monkeypatch, torch.float16)
    assert 0 < sum(count for (folder, _), count in calls.items() if folder != "kernels") <= 2 * 15 + NUMBERING


def test_a_block_call(graphs, monkeypatch):
    assert 0 < in_each_block(compiled, monkeypatch).total() <= 9


def test_a_block_call_with_both_nodes(graphs, monkeypatch):
    assert (
        0
        < in_each_block(lambda model: compiled(patched(model, "native")), monkeypatch).total()
        <= 9 + NUMBERING + 2 * 7
    )


def test_none_in_a_block_once_a_part_has_stepped_aside(monkeypatch):
    monkeypatch.setattr(verdict, "LEAST_GAIN", 100)
    assert not in_each_block(lambda model: SagePatchAttention.execute(model)[0], monkeypatch)


@pytest.mark.skipif(sys.platform != "linux", reason="counts page faults")
def test_no_depth_of_the_stack_makes_a_hot_call_map_memory(wan, monkeypatch):
    import resource

    def hot(a, b, c, d, e, f, g, h, i, j, k, m):
        """Its frame is larger than the step from one depth to the next."""

    def faults_at(depth):
        if depth:
            return faults_at(depth - 1)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(200):
            hot(*range(12))
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    def inside(*arguments):
        faults.extend(map(faults_at, range(300)))
        return pad(*arguments)

    faults, pad = [], comfy.ldm.common_dit.pad_to_patch_size
    monkeypatch.setattr(comfy.ldm.common_dit, "pad_to_patch_size", inside)
    wan.sample(patched(wan.model, "native"), steps=1)
    assert max(faults) < 50
