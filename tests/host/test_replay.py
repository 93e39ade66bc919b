"""When steps are replayed, and that no bit changes. tests/server/test_replay_on_gpu.py has the real graphs."""

import shutil
from types import SimpleNamespace

import comfy.ldm.common_dit
import comfy.model_management
import pytest
import torch

from sagepatch.attention import repair
from sagepatch.cli.instruments import random_models
from sagepatch.nodes.attention_patch import SagePatchAttention
from sagepatch.nodes.compile_model import SagePatchCompile
from sagepatch.nodes.host import replayed_model, scope
from sagepatch.runtime import replay, storage, supervisor, timing, verdict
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
    monkeypatch.setattr(supervisor, "LONGEST_REPLAYED_MS", 1e9)  # Whatever else is loading the CPU.
    monkeypatch.setattr(scope, "can_capture", lambda device: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (card.free, 2**40))
    monkeypatch.setattr(comfy.model_management, "get_free_memory", lambda *_: card.free)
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


@pytest.mark.parametrize("what", ["hook", "global hook", "attribute", "method", "function"])
def test_a_change_between_steps_ends_it(wan, monkeypatch, inside, what):
    block, hooks = wan.model.model.diffusion_model.blocks[1], []
    head = wan.model.model.diffusion_model.head
    forward = type(head).forward

    def halve(module, inputs, out):
        return out / 2 if module is head else None

    def change(step, *_):
        if step == 3:
            {
                "hook": lambda: hooks.append(head.register_forward_hook(halve)),
                "global hook": lambda: hooks.append(torch.nn.modules.module.register_module_forward_hook(halve)),
                "attribute": lambda: changes.setattr(block.norm1, "eps", 5.0),
                "method": lambda: changes.setattr(type(head), "forward", lambda *a: forward(*a) / 2),
                "function": lambda: changes.setattr(comfy.ldm.common_dit, "pad_to_patch_size", lambda x, *_: x / 2),
            }[what]()

    runs = []
    wan.sample(kept(both(wan.model), True), steps=8)  # A model's first run keeps more of its calls in Python.
    for model in (wan.model, kept(both(wan.model), True)):
        with monkeypatch.context() as changes:
            runs.append(wan.sample(model, steps=8, callback=change))
        while hooks:
            hooks.pop().remove()
    stock, ours = runs
    assert ours.error_against(stock) < 1e-4 < 0.01 < wan.sample(steps=8).error_against(stock)
    assert ours.compile["replayed_calls"] == 3 and "changed between steps" in ours.compile["not_replayed"]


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


def test_every_layer_is_compared_twice_in_twenty_steps(wan, checked):
    plain, replayed = with_and_without(wan, checked.model, steps=20)
    assert replayed.compile["replayed_calls"] >= 17 and replayed.attention["checked_calls"] >= 2 * 6
    assert replayed.attention["worst_error"] == pytest.approx(plain.attention["worst_error"], rel=0.1)


def test_a_kernel_that_goes_wrong_during_replay_is_found_at_the_same_step_in_every_run(wan, checked):
    def spoil(step, *_):
        checked.factor.fill_(1.5 if step >= 3 else 1.01)

    def sample():
        checked.factor.fill_(1.01)
        return wan.sample(kept(checked.model, True), steps=26, callback=spoil)

    first, sampled = sample(), sample()
    replayed_model._verified.clear()
    verdict.forget()
    shutil.rmtree(storage.cache_folder() / "verdicts")
    assert torch.equal(first.latent, sampled.latent) and torch.equal(sample().latent, sampled.latent)
    assert sum(len(redo["layers"]) for redo in sampled.attention["redone"]) == 6
    assert sampled.attention["calls"]["native"] >= 4 * 6 and sampled.compile["replayed_calls"] > 18


def test_attention_that_python_has_to_check_is_not_captured(wan, plant):
    plant(Planted())
    assert "planted" in with_and_without(wan, both(wan.model, "planted"))[1].compile["not_replayed"]


@pytest.fixture
def clock(inside, graphs, monkeypatch):
    """A model call takes 100 ms as stock and 115 compiled."""
    clock = SimpleNamespace(now=0.0, replay_ms=30)

    def takes(ms, result=None):
        clock.now += ms
        return result

    launch, fake_time = RecordedGraph.replay, SimpleNamespace(perf_counter=lambda: clock.now / 1000)
    inside(lambda x: takes(100, x))
    graphs.backend = lambda graph: lambda *inputs: takes(5, graph(*inputs))
    monkeypatch.setattr(RecordedGraph, "replay", lambda graph: takes(clock.replay_ms, launch(graph)))
    monkeypatch.setattr(timing.Stopwatch, "_now", lambda _: clock.now)
    for module in (verdict, replay):
        monkeypatch.setattr(module, "time", fake_time)
    return clock


@pytest.mark.parametrize(("replay_ms", "steps", "is_replayed"), [(30, 6, True), (30, 2, False), (99, 20, False)])
def test_the_verdict_replays_where_a_whole_run_gains(wan, clock, replay_ms, steps, is_replayed):
    model, runs, clock.replay_ms = SagePatchCompile.execute(wan.model)[0], [], replay_ms
    for _ in range(2):
        runs.append(wan.sample(model, steps=steps))
        verdict.forget()
    assert torch.equal(runs[0].latent, runs[1].latent)
    for report in (run.compile for run in runs):
        assert bool(report["replayed_calls"]) == is_replayed != bool(report["stepped_aside"])
        assert report["verdict"]["ms"] == pytest.approx(replay_ms if is_replayed else 100)


def test_a_node_that_gains_only_by_replay_follows_the_room_on_the_card(wan, clock, card):
    for card.free, is_replayed in ((2**28, False), (2**40, True), (2**28, False)):
        verdict.forget()
        report = wan.sample(SagePatchCompile.execute(wan.model)[0], steps=STEPS).compile
        assert bool(report["replayed_calls"]) == is_replayed != bool(report["stepped_aside"])
        assert is_replayed or "no room" in report["not_replayed"]


def test_a_schedule_of_many_prompts_is_not_replayed(wan, clock, monkeypatch):
    def scheduled(architecture):
        ((text, options),), latent = inputs(architecture)
        return [[text, {**options, "start_percent": n / 5, "end_percent": (n + 1) / 5}] for n in range(5)], latent

    inputs = random_models.random_inputs
    monkeypatch.setattr(random_models, "random_inputs", scheduled)
    assert "gains nothing" in wan.sample(SagePatchCompile.execute(wan.model)[0], steps=10).compile["stepped_aside"]
