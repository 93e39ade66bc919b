"""The verdict and the supervisor on a real server, with Inductor, our kernels and dynamic VRAM."""

import statistics
from types import SimpleNamespace

import pytest
import torch

from sagepatch.cli.harness.server import Server
from sagepatch.cli.harness.workflows import (
    attention_node,
    compile_node,
    keep_node,
    sampling_workflow,
    trial_attention_node,
)

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("supervisor")]
MODEL, BLOCKS, STEPS, TOLERANCE = "demo-wan", 4, 6, 0.015
BOTH = (attention_node(), compile_node())
KEPT = (attention_node(backend="triton_int8"), compile_node(), keep_node())  # Whatever else is loading the card.

FAULTY_GRAPHS = """
import itertools
import torch
from comfy.patcher_extension import WrappersMP
from sagepatch.compile_patches.checked_graph import CheckedGraph
from sagepatch.runtime import timing

timing.pace = lambda device: 1.0  # Or other work on the card could void a verdict between two starts.

FAULTS = {"nan": lambda x: x * torch.nan, "memory": lambda x: x.new_empty(2**40)}
run, planted = CheckedGraph.run, []

def run_with_fault(graph, *inputs):
    outputs = run(graph, *inputs)
    for fault, first_call, calls in planted:
        if next(calls) >= first_call:
            return [FAULTS[fault](x) for x in outputs]
    return outputs

CheckedGraph.run = run_with_fault

class FaultyGraphs:
    INPUTS = {"model": ("MODEL",), "fault": ("STRING",), "first_call": ("INT",)}
    INPUT_TYPES = classmethod(lambda cls: {"required": cls.INPUTS})
    RETURN_TYPES, FUNCTION = ("MODEL",), "apply"

    def apply(self, model, fault, first_call):
        def sample(executor, *args, **kwargs):
            planted.append((fault, first_call, itertools.count()))
            try:
                return executor(*args, **kwargs)
            finally:
                planted.clear()

        model = model.clone()
        model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "fault", sample)
        return (model,)

NODE_CLASS_MAPPINGS = {"FaultyGraphs": FaultyGraphs}
"""


def sample(server, *patches, model=MODEL):
    outcome = server.run(sampling_workflow(model, patches, steps=STEPS))
    step_ms, peak = [round(ms, 1) for ms in outcome.step_ms], outcome.peak_bytes / 2**20
    print(f"{model} with {[kind for kind, _ in patches]}: steps of {step_ms} ms, peak {peak:.0f} MiB\n{outcome.log}")
    return outcome


def steady_ms(outcome):
    return statistics.median(outcome.step_ms[1:])


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """A server that has been restarted, and the runs from before and after that."""
    server = Server(folder := tmp_path_factory.mktemp("server"), environment={"SAGEPATCH_CACHE": str(folder / "cache")})
    (folder / "faults").mkdir()
    (folder / "faults" / "__init__.py").write_text(FAULTY_GRAPHS)
    server.add_pack(folder / "faults")
    with server:
        zeroed, stock = sample(server, trial_attention_node("zeroed")), sample(server)
        ours = [sample(server, *BOTH) for _ in range(2)]
    assert "prepared for dynamic VRAM" in zeroed.log and stock.paged_bytes > 2**25
    assert zeroed.error_against(stock) > 3 * TOLERANCE
    with server:
        yield SimpleNamespace(server=server, stock=stock, ours=[*ours, sample(server, *BOTH)])


def test_the_same_bits_in_the_verdicts_run_in_the_next_and_after_a_restart(started):
    first, *later = started.ours
    assert first.error_against(started.stock) < TOLERANCE and first.compile["verdict"]["moved"] < 0.03
    assert first.compile["compiled_calls"] == BLOCKS * STEPS or "gains nothing" in first.compile["stepped_aside"]
    assert all(torch.equal(run.latent, first.latent) for run in later)
    assert later[-1].attention["measuring_seconds"] == 0 and later[-1].compile["verdict"] == first.compile["verdict"]


@pytest.mark.parametrize("run", range(3), ids=["first", "second", "restarted"])
def test_the_peak_of_memory_is_near_stocks(started, run):
    assert started.ours[run].peak_bytes <= 1.05 * started.stock.peak_bytes


@pytest.mark.parametrize(("fault", "said"), [("nan", "gave NaN"), ("memory", "ran out of memory")])
@pytest.mark.parametrize("step", [3, STEPS])
def test_a_graph_that_fails_in_a_later_step(started, fault, said, step):
    sound = sample(started.server, *KEPT)
    planted = ("FaultyGraphs", {"fault": fault, "first_call": BLOCKS * (step - 1) + 1})
    outcome = sample(started.server, *KEPT, planted)
    assert sound.compile["compiled_calls"] == BLOCKS * STEPS and list(sound.attention["calls"]) == ["triton_int8"]
    assert said in outcome.compile["stepped_aside"] and outcome.compile["repeated_model_calls"] == 1
    assert outcome.error_against(started.stock) < TOLERANCE and ("begins again" in outcome.log) == (fault == "nan")
    assert not outcome.attention["stepped_aside"] and not outcome.attention["redone"]
    assert torch.equal(sample(started.server, *KEPT).latent, sound.latent)


def test_a_unet_gets_a_verdict_and_repeats_its_bits(started):
    first, stock, second = (sample(started.server, *patches, model="small-sd") for patches in (BOTH, (), BOTH))
    assert torch.equal(first.latent, second.latent) and second.error_against(stock) < TOLERANCE
    assert second.compile["verdict"]["speed_up"] >= 1 and not first.compile["fallbacks"]


def test_on_a_quiet_card_the_verdict_tells_what_the_steps_gain(started):
    run = started.ours[1]
    gain = steady_ms(started.stock) / steady_ms(run)
    assert gain > 0.97 and run.attention["verdict"]["speed_up"] == pytest.approx(gain, rel=0.2)
