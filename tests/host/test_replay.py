"""When steps are replayed, and that no bit changes. tests/server/test_replay_on_gpu.py has the real graphs."""

import itertools
from types import SimpleNamespace

import comfy.ldm.common_dit
import pytest
import torch

from sagepatch.attention import repair
from sagepatch.nodes.attention_patch import SagePatchAttention
from sagepatch.nodes.compile_model import SagePatchCompile
from sagepatch.nodes.host import scope
from sagepatch.runtime import replay, timing, verdict
from support.host import kept, ran_compiled, with_override
from support.planted import Planted
from support.recorded_graph import RecordedGraph

STEPS = 6
pytestmark = pytest.mark.usefixtures("only_native", "graphs")


@pytest.fixture(autouse=True)
def card(monkeypatch):
    card = SimpleNamespace(graphs=[], free=2**40)

    def new_graph(device):
        card.graphs.append(RecordedGraph(device))
        return card.graphs[-1]

    monkeypatch.setattr(replay, "CudaGraph", new_graph)
    monkeypatch.setattr(scope, "can_capture", lambda device: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (card.free, 2**40))
    yield card
    assert all(graph.operations is None for graph in card.graphs), "a graph outlived its run"


@pytest.fixture
def inside(monkeypatch):
    """Makes ComfyUI's own code do something to the latent at the start of each model call."""
    pad = comfy.ldm.common_dit.pad_to_patch_size
    return lambda change: monkeypatch.setattr(
        comfy.ldm.common_dit, "pad_to_patch_size", lambda x, *a: pad(change(x), *a)
    )


def both(model, backend="auto", **inputs):
    return SagePatchCompile.execute(SagePatchAttention.execute(model, backend, **inputs)[0])[0]


def with_and_without(fixture, model, steps=STEPS, **options):
    plain, replayed = (fixture.sample(kept(model, on), steps=steps, **options) for on in (False, True))
    assert torch.equal(plain.latent, replayed.latent) and plain.compile["replayed_calls"] == 0
    return plain, replayed


@pytest.mark.parametrize(("name", "cfg"), [("wan", 4), ("flux", 1), ("sd15", 4), ("z-image", 1)])
def test_replay_changes_no_bit_and_no_count(small, name, cfg):
    plain, replayed = with_and_without(small(name), both(small(name).model), cfg=cfg)
    assert ran_compiled(replayed) and replayed.compile["replayed_calls"] >= STEPS - 2
    assert replayed.compile["compiled_calls"] == plain.compile["compiled_calls"]
    assert replayed.attention["calls"] == plain.attention["calls"] != {}
    assert "were replayed from a CUDA graph" in replayed.log


def test_steps_outside_the_range_get_a_graph_of_their_own(wan, card):
    model = both(wan.model, start_percent=0.5)
    wan.sample(kept(model, True))
    card.graphs.clear()
    assert with_and_without(wan, model, steps=10)[1].compile["replayed_calls"] >= 7 and len(card.graphs) == 2


def test_a_weight_that_moves_in_mid_run_drops_the_graph(wan):
    weight = wan.model.model.diffusion_model.head.head.weight
    with torch.inference_mode():
        original, other = weight.data, weight.data * 2

    def move(step, *_):
        weight.data = other if 2 <= step < 7 else original

    assert 3 < with_and_without(wan, both(wan.model), steps=8, callback=move)[1].compile["replayed_calls"] < 7


def test_other_peoples_code_prevents_it(wan):
    calls = []
    model = with_override(both(wan.model), lambda default, *a, **k: calls.append(1) or default(*a, **k))
    assert with_and_without(wan, model)[1].compile["replayed_calls"] == 0 and len(calls) == 2 * 6 * STEPS


def test_a_wrapper_that_could_change_the_model_between_steps_prevents_it(wan):
    model = both(wan.model)
    model.set_model_unet_function_wrapper(lambda apply, call: apply(call["input"], call["timestep"], **call["c"]))
    assert with_and_without(wan, model)[1].compile["replayed_calls"] == 0


def test_a_module_that_counts_its_calls_is_never_captured(wan, card, inside, monkeypatch):
    head = wan.model.model.diffusion_model.head
    monkeypatch.setattr(head, "calls", 0, raising=False)

    def count(x):
        head.calls += 1
        return x

    inside(count)
    assert with_and_without(wan, both(wan.model))[1].compile["replayed_calls"] == 0 and not card.graphs


@pytest.mark.parametrize("change", [lambda x: x * x.abs().max().item(), lambda x: x.new_empty(2**50)])
def test_a_capture_that_fails_costs_nothing_but_the_replay(wan, inside, change):
    in_capture = torch.utils._python_dispatch._get_current_dispatch_mode
    inside(lambda x: change(x) if in_capture() else x)
    replayed = with_and_without(wan, both(wan.model))[1]
    assert ran_compiled(replayed) and replayed.compile["repeated_model_calls"] == 0
    assert replayed.compile["replayed_calls"] == 0 and replayed.compile["not_replayed"]


def test_a_graph_that_gives_other_bits_is_not_used(wan, inside):
    inside(lambda x: x * 1.001 if torch.utils._python_dispatch._get_current_dispatch_mode() else x)
    report = with_and_without(wan, both(wan.model))[1].compile
    assert report["replayed_calls"] == 0 and "other bits" in report["not_replayed"]


def test_a_full_card_gets_no_graph(wan, card):
    card.free = 2**28
    assert "no room" in with_and_without(wan, both(wan.model))[1].compile["not_replayed"] and not card.graphs


@pytest.fixture
def checked(small, plant, monkeypatch):
    """A quantised kernel whose error can be set without any Python running. Only Python mends a call here."""
    factor = torch.tensor(1.01)
    plant(Planted(fault=lambda out, call, number: out * factor))
    monkeypatch.setattr(repair.Row, "redo_if_failed", lambda *a, **k: None)
    monkeypatch.setattr(repair, "_is_admitted", lambda call: True)
    monkeypatch.setattr(repair, "_passed_trial", {})
    monkeypatch.setattr(repair, "may_take", lambda call: True)
    model = both(small("wan").model, "planted")
    small("wan").sample(kept(model, True))
    return SimpleNamespace(factor=factor, model=model)


def test_every_layer_is_compared_again_after_eighteen_replayed_steps(wan, checked):
    plain, replayed = with_and_without(wan, checked.model, steps=21)
    assert replayed.compile["replayed_calls"] >= 18 and replayed.attention["checked_calls"] >= 2 * 6
    assert replayed.attention["worst_error"] == pytest.approx(plain.attention["worst_error"], rel=0.1)


def test_a_kernel_that_goes_wrong_during_replay_is_found(wan, checked):
    def spoil(step, *_):
        checked.factor.fill_(1.5 if step >= 3 else 1.01)

    sampled = wan.sample(kept(checked.model, True), steps=26, callback=spoil)
    assert sum(len(redo["layers"]) for redo in sampled.attention["redone"]) == 6
    assert sampled.attention["calls"]["native"] >= 4 * 6 and sampled.compile["replayed_calls"] > 18


def test_attention_that_python_has_to_check_is_not_captured(wan, plant):
    plant(Planted())
    assert "planted" in with_and_without(wan, both(wan.model, "planted"))[1].compile["not_replayed"]


@pytest.mark.parametrize(("replay_ms", "steps", "is_replayed"), [(30, 6, True), (30, 2, False), (99, 20, False)])
def test_the_verdict_replays_where_a_whole_run_gains(wan, inside, graphs, monkeypatch, replay_ms, steps, is_replayed):
    clock = SimpleNamespace(now=0.0)

    def takes(ms, result=None):
        clock.now += ms
        return result

    launch, fake_time = RecordedGraph.replay, SimpleNamespace(perf_counter=lambda: clock.now / 1000)
    inside(lambda x: takes(100, x))
    graphs.backend = lambda graph: lambda *inputs: takes(5, graph(*inputs))
    monkeypatch.setattr(RecordedGraph, "replay", lambda graph: takes(replay_ms, launch(graph)))
    monkeypatch.setattr(timing.Stopwatch, "_now", lambda _: clock.now)
    for module in (verdict, replay):
        monkeypatch.setattr(module, "time", fake_time)
    model, runs = SagePatchCompile.execute(wan.model)[0], []
    for _ in range(2):
        runs.append(wan.sample(model, steps=steps))
        verdict.forget()
    for run, other in itertools.permutations(runs):
        assert torch.equal(run.latent, other.latent) and bool(run.compile["replayed_calls"]) == is_replayed
        assert bool(run.compile["stepped_aside"]) != is_replayed
        assert run.compile["verdict"]["ms"] == pytest.approx(replay_ms if is_replayed else 100)
