"""The verdict, on a clock that the tests move: each model call, attention call and graph takes what they say."""

import json
from types import SimpleNamespace

import comfy.ldm.common_dit
import comfy.sample
import comfy.samplers
import comfy.sd
import pytest
import torch

from sagepatch.attention import plan, selection
from sagepatch.attention.checking import sampled_rows
from sagepatch.cli.demo import model as demo
from sagepatch.compile_patches import compiler
from sagepatch.nodes.attention_patch import SagePatchAttention
from sagepatch.nodes.compile_model import SagePatchCompile
from sagepatch.runtime import timing, verdict
from sagepatch.runtime.current import current
from sagepatch.runtime.parts import LEAST_TOLERANCE
from support import planted as faults
from support.host import Fixture, listening, patched, ran_compiled, with_override
from support.planted import Planted

SIZES = {"latent": (16, 3, 14, 16), "text": (128, 64), "steps": 3}  # Enough keys for `auto` to quantise.
pytestmark = pytest.mark.usefixtures("only_native")


@pytest.fixture
def costs(wan, plant, graphs, monkeypatch):
    """Milliseconds a model call: stock's, what each part adds, and what the first calls of a run add."""
    costs = SimpleNamespace(stock=100, attention=-30, compile=-30, at_first=[], now=0.0, calls=0, off=1.01, factor=1)
    pad = comfy.ldm.common_dit.pad_to_patch_size

    def once_a_call(*arguments):
        costs.now += costs.stock + (costs.at_first.pop(0) if costs.at_first else 0)
        costs.calls += 1
        return pad(*arguments)

    def kernel(out, call, number):
        costs.now += costs.attention / 6
        return out * costs.off

    def block(graph, *inputs):
        costs.now += costs.compile / 3
        return [x if current.dry_run else x * costs.factor for x in graph(*inputs)]

    def compiling(graph):
        costs.now += 20_000
        return lambda *inputs: block(graph, *inputs)

    costs.kernel, graphs.backend = plant(Planted(fault=kernel)), compiling
    monkeypatch.setattr(comfy.ldm.common_dit, "pad_to_patch_size", once_a_call)
    monkeypatch.setattr(timing.Stopwatch, "_now", lambda _: costs.now)
    monkeypatch.setattr(verdict, "time", SimpleNamespace(perf_counter=lambda: costs.now / 1000))
    monkeypatch.setattr(plan, "time_undisturbed", lambda runs, *_: {name: 1.0 + 9 * ("/" in name) for name in runs})
    monkeypatch.setattr(type(costs.kernel), "build", lambda _: "1")
    return costs


def with_nodes(model, nodes="both", backend="auto", **inputs):
    model = model if nodes == "compile" else SagePatchAttention.execute(model, backend, **inputs)[0]
    return model if nodes == "attention" else SagePatchCompile.execute(model)[0]


def restart():
    for module in (selection, verdict, compiler):
        module.forget()


def at_work(sampled):
    attention, blocks = sampled.attention.get("calls"), sampled.compile.get("compiled_calls")
    assert attention in (None, {}, {"planted": 18}) and blocks in (None, 0, 9)
    return "+".join(name for name, calls in (("attention", attention), ("compile", blocks)) if calls) or "stock"


@pytest.mark.parametrize(
    ("attention", "compile_ms", "kept"),
    [
        (-30, -30, "attention+compile"),
        (-30, 20, "attention"),
        (-30, -0.5, "attention"),
        (20, -30, "compile"),
        (20, 20, "stock"),
        (-1, 0, "stock"),
    ],
)
def test_only_what_gains_stays_with_the_same_bits_in_every_run(wan, costs, attention, compile_ms, kept):
    costs.attention, costs.compile, model = attention, compile_ms, with_nodes(wan.model)
    first, calls = wan.sample(model, **SIZES), costs.calls
    second = wan.sample(model, **SIZES)
    restart()
    costs.attention = costs.compile = 50  # It is not timed again.
    third = wan.sample(model, **SIZES)
    assert [at_work(run) for run in (first, second, third)] == [kept] * 3 and costs.calls == calls + 6
    assert torch.equal(first.latent, second.latent) and torch.equal(first.latent, third.latent)
    assert torch.equal(first.latent, wan.sample(**SIZES).latent) or kept != "stock"
    ms = 100 + attention * ("attention" in kept) + compile_ms * ("compile" in kept)
    for name, report in (("attention", third.attention), ("compile", third.compile)):
        figures = report["verdict"]
        assert [figures[key] for key in ("ms", "stock_ms", "speed_up")] == pytest.approx([ms, 100, 100 / ms])
        assert (1e-4 < figures["moved"] < 0.02) == ("attention" in kept)
        assert ("gains nothing" in (report["stepped_aside"] or "")) == (name not in kept)
    assert third.log.count(f"a model call takes {ms:.0f} ms, and 100 ms with stock ComfyUI: {100 / ms:.2f}x") == 1


def test_a_cpu_that_is_slow_for_a_while_prolongs_the_race(wan, costs):
    costs.stock, costs.attention, costs.at_first = 400, -40, [0, 0, 300, 300, 0, 300, 300, 0, 0, 300, 0]
    sampled = wan.sample(with_nodes(wan.model, "attention"), **SIZES)
    assert at_work(sampled) == "attention" and sampled.attention["verdict"]["speed_up"] == pytest.approx(400 / 360)


def test_a_layer_that_fails_in_the_verdicts_run_changes_no_bit(wan, costs, small):
    half, costs.off = small("wan", torch.float16), 1.07
    first, second = (half.sample(with_nodes(half.model, backend="planted"), **SIZES) for _ in range(2))
    assert torch.equal(first.latent, second.latent) and first.attention["redone"] == second.attention["redone"] != []


def test_a_named_backend_stays_though_it_loses(wan, costs):
    costs.attention = costs.compile = 25
    sampled = wan.sample(with_nodes(wan.model, backend="planted"), **SIZES)
    assert at_work(sampled) == "attention" and sampled.attention["verdict"]["speed_up"] == pytest.approx(0.8)


@pytest.mark.parametrize("stock_ms", [100, 2000])
@pytest.mark.parametrize("at_first", [[30_000], [0, 1000], [30_000, 1000, 300]], ids=str)
@pytest.mark.parametrize(("share", "kept"), [(-0.1, "compile"), (0.1, "stock")])
def test_loading_and_warming_up_mislead_it_in_neither_direction(wan, costs, stock_ms, at_first, share, kept):
    costs.stock, costs.compile, costs.at_first = stock_ms, share * stock_ms, list(at_first)
    assert at_work(wan.sample(with_nodes(wan.model, "compile"), **SIZES)) == kept


@pytest.mark.parametrize(("loading", "extra_calls"), [(0, 1), (3000, 1), (30_000, 2)])
def test_a_long_call_costs_one_of_stocks_and_one_more_of_ours_after_slow_loading(wan, costs, loading, extra_calls):
    costs.stock, costs.attention, costs.at_first = 10_000, -4970, [loading]
    sampled = wan.sample(with_nodes(wan.model), **SIZES)
    assert at_work(sampled) == "attention+compile" and costs.calls == 3 + extra_calls
    restart()
    for run in (sampled, wan.sample(with_nodes(wan.model), **SIZES)):
        assert run.attention["verdict"]["speed_up"] == pytest.approx(2)


def test_a_first_step_that_is_kept_exact_does_not_hide_the_gain(wan, costs):
    sampled = wan.sample(with_nodes(wan.model, "attention", start_percent=0.2), **SIZES)
    assert sampled.attention["calls"] == {"planted": 12, "native": 6}


def test_a_graph_that_passes_its_check_and_is_wrong_in_the_model(wan, costs):
    costs.factor, costs.off = -1, 1
    sampled = wan.sample(with_nodes(wan.model), **SIZES)
    assert at_work(sampled) == "attention" and "moved the model's output" in sampled.compile["stepped_aside"]
    wan.assert_matches_stock(sampled, 1e-4, **SIZES)
    costs.factor = 1
    assert at_work(wan.sample(with_nodes(wan.model), **SIZES)) == "attention+compile"


def test_a_kernel_that_is_wrong_in_the_rows_that_are_not_sampled(wan, costs):
    def elsewhere(out, call, number):
        phase = 2 * (current.attention.block + 1) + current.attention.position - 1
        sampled = sampled_rows(call.queries, phase, out.device)
        return (out * -3).index_copy_(1, sampled, out[:, sampled])

    costs.kernel.fault, sizes = elsewhere, {**SIZES, "steps": 1}
    sampled = wan.sample(with_nodes(wan.model, "attention", "planted"), **sizes)
    assert torch.equal(sampled.latent, wan.sample(**sizes).latent) and "moved" in sampled.attention["stepped_aside"]


def test_a_model_with_a_hook_inside_borrows_the_verdict_or_is_not_compared(wan, costs):
    def with_a_hook():
        with wan.model.model.diffusion_model.head.register_forward_hook(lambda *_: None):
            return wan.sample(with_nodes(wan.model, "attention"), **SIZES)

    costs.attention, alone = 20, with_a_hook()
    assert at_work(alone) == "attention" and costs.calls == 3
    assert "not compared with stock ComfyUI: a hook from test_verdict.py is inside" in alone.log
    wan.sample(with_nodes(wan.model, "attention"), **SIZES)
    assert at_work(with_a_hook()) == "stock"


@pytest.mark.parametrize(("attention", "kept"), [(20, "stock"), (-20, "attention")])
def test_code_that_comes_with_the_options_is_left_out_of_the_verdict(wan, costs, attention, kept):
    costs.attention, seen = attention, []
    model = with_override(wan.model, lambda attention, *a, **k: seen.append(None) or attention(*a, **k) * 0.5)
    expected = wan.sample(model, **SIZES)
    first, second = (wan.sample(with_nodes(model, "attention"), **SIZES) for _ in range(2))
    assert [at_work(first), at_work(second)] == [kept] * 2 and len(seen) == 3 * 18
    assert torch.equal(first.latent, second.latent) and first.error_against(expected) < 0.01
    assert first.attention["verdict"]["stock_ms"] == pytest.approx(100)


def test_a_model_that_needs_another_nodes_option_is_not_compared(wan, costs, monkeypatch):
    network, forward = wan.model.model.diffusion_model, type(wan.model.model.diffusion_model).forward_orig
    monkeypatch.setattr("sagepatch.nodes.host.others._in_class", lambda _: None)

    def needy(self, x, *args, transformer_options, **kwargs):
        return transformer_options["theirs"](forward(self, x, *args, transformer_options=transformer_options, **kwargs))

    monkeypatch.setattr(type(network), "forward_orig", needy)
    (model := wan.model.clone()).model_options["transformer_options"]["theirs"] = lambda x: x * 0.5
    sampled = wan.sample(with_nodes(model, "attention"), **SIZES)
    assert at_work(sampled) == "attention" and sampled.error_against(wan.sample(model, **SIZES)) < 0.01
    assert "without another node's theirs the model raised KeyError" in sampled.log and "stepped" not in sampled.log


@pytest.mark.parametrize("lucky_call", [3, 4])
@pytest.mark.parametrize(("compile_ms", "kept"), [(-5, "compile"), (5, "stock")])
def test_one_lucky_call_decides_nothing(wan, costs, lucky_call, compile_ms, kept):
    costs.compile, costs.at_first = compile_ms, [0] * lucky_call + [-30]
    assert at_work(wan.sample(with_nodes(wan.model, "compile"), **SIZES)) == kept


@pytest.mark.parametrize("change", ["seed", "prompt", "size", "checkpoint", "precision", "version", "damage", "pace"])
def test_what_needs_a_new_verdict(wan, costs, fresh_cache, monkeypatch, change):
    monkeypatch.setattr(timing, "pace", lambda device: 2.0)
    wan.sample(with_nodes(wan.model, "attention"), **SIZES)
    sizes = {"seed": {"seed": 2}, "prompt": {"text": (200, 64)}, "size": {"latent": (16, 6, 14, 16)}}.get(change, {})
    if change == "checkpoint":
        wan = Fixture("wan")
        with torch.inference_mode():
            for weight in wan.model.model.parameters():
                weight.mul_(1.01)
    elif change == "version":
        monkeypatch.setattr(type(costs.kernel), "build", lambda _: "2")
    elif change == "damage":
        (path,) = (fresh_cache / "verdicts").iterdir()
        path.write_text(json.dumps({**json.loads(path.read_text()), "milliseconds": {"stock": 0.0}}))
    elif change == "pace":
        monkeypatch.setattr(timing, "pace", lambda device: 1.0)
    restart()
    costs.calls, inputs = 0, {"precision": "fast"} if change == "precision" else {}
    wan.sample(with_nodes(wan.model, "attention", **inputs), **{**SIZES, **sizes})
    assert (costs.calls > 3) == (change not in ("seed", "prompt"))


def test_a_part_that_could_not_compile_gets_another_verdict_after_a_restart(wan, costs, graphs):
    working, graphs.backend = graphs.backend, lambda graph: 1 / 0
    assert "the compiler failed" in wan.sample(with_nodes(wan.model, "compile"), **SIZES).log
    restart()
    graphs.backend = working
    assert ran_compiled(wan.sample(with_nodes(wan.model, "compile"), **SIZES))


def test_a_render_that_fits_only_with_our_attention_finishes_and_stock_is_tried_once(wan, costs, monkeypatch):
    model = with_nodes(wan.model, "attention", "planted")
    monkeypatch.setattr("comfy.ops.scaled_dot_product_attention", lambda *_, **__: faults.out_of_memory(0, 0, 0))
    monkeypatch.setattr("sagepatch.nodes.host.others.is_trusted", lambda code: True)
    runs = [wan.sample(model, **SIZES) for _ in range(2)]
    assert [at_work(run) for run in runs] == ["attention"] * 2 and costs.calls == 3 + 1 + 3
    assert all("the comparison ran out of memory" in run.log for run in runs)


@pytest.mark.parametrize("denoise", [1.0, 0.1], ids=["from noise", "the last steps"])
@pytest.mark.parametrize(("precision", "off"), [("balanced", 0.04), ("fast", 0.16)])
def test_on_the_trained_model_a_kernel_near_its_bound_is_far_inside_the_verdicts(plant, precision, off, denoise):
    def noisy(out, call, number):
        return out + off * out.square().mean((1, 3), keepdim=True).sqrt() * torch.randn_like(out)

    plant(Planted(fault=noisy, grade=precision))
    text, latent = [[demo.encode_prompt("cat")[None], {}]], torch.zeros(1, *demo.LATENT)
    with torch.inference_mode(), listening() as records:
        stock = comfy.sd.load_diffusion_model(str(demo.WEIGHTS), {"dtype": torch.float32})

        def sample(model, steps, latent, denoise=1.0):
            noise, options = torch.randn_like(latent), {"denoise": denoise, "disable_pbar": True}
            return comfy.sample.sample(model, noise, steps, 1.0, "euler", "simple", text, text, latent, **options)

        sample(patched(stock, "planted", precision=precision), 1, sample(stock, 4, latent), denoise)
    (report,) = (record.sagepatch["attention"] for record in records if hasattr(record, "sagepatch"))
    assert report["calls"] == {"planted": 10} and 0.001 < report["verdict"]["moved"] < LEAST_TOLERANCE / 2


def test_a_long_calls_time_is_taken_once_more_and_only_from_a_call_of_its_size(wan, costs, monkeypatch):
    def guided_at_first(given):
        conds = given["conds"] if given["sigma"][0] > 0.99 or given["sigma"][0] < 0.9 else [given["conds"][0], None]
        costs.stock = 10_000 if conds[1] else 7000
        return comfy.samplers.calc_cond_batch(
            given["model"], conds, given["input"], given["sigma"], given["model_options"]
        )

    costs.attention, costs.at_first, readings = -4000, [500], []
    (model := with_nodes(wan.model, "attention").clone()).set_model_sampler_calc_cond_batch_function(guided_at_first)
    monkeypatch.setattr(timing.Stopwatch, "_now", lambda _: readings.append(costs.calls) or costs.now)
    sampled = wan.sample(model, **{**SIZES, "steps": 5}, cfg=3.0)
    assert sampled.attention["verdict"]["ms"] == pytest.approx(6000) and max(readings) < costs.calls


def test_no_graph_is_compiled_for_blocks_that_a_patch_keeps_uncompiled(wan, costs, graphs):
    (model := with_nodes(wan.model, "compile").clone()).set_model_attn2_patch(lambda given: given["x"])
    first = wan.sample(model, **SIZES)
    assert not graphs and first.compile["verdict"]["speed_up"] == 1 and "patches it from inside" in first.log
    restart()
    costs.calls = 0
    assert "gains nothing" in wan.sample(model, **SIZES).log and costs.calls == 3
    assert ran_compiled(wan.sample(with_nodes(wan.model, "compile"), **SIZES))


def test_a_verdict_without_a_broken_kernel_holds_until_that_kernel_works(wan, costs):
    def calls_after_a_restart():
        restart()
        costs.calls = 0
        return at_work(wan.sample(with_nodes(wan.model, "attention"), **SIZES)), costs.calls > 3

    working, costs.kernel.fault, costs.kernel.faulty_in_trial = costs.kernel.fault, faults.raising, True
    assert [calls_after_a_restart() for _ in range(2)] == [("stock", True), ("stock", False)]
    costs.kernel.fault = working
    assert calls_after_a_restart() == ("attention", True)


def test_the_verdict_says_how_it_bears_on_this_runs_steps(wan):
    def verdict_of(model, **options):
        return wan.sample(model, **options).attention["verdict"]

    model, doubled = patched(wan.model, "native"), patched(wan.model, "native")
    twice = lambda apply, call: [apply(call["input"], call["timestep"], **call["c"]) for _ in range(2)][1]  # noqa: E731
    doubled.set_model_unet_function_wrapper(twice)
    assert [(each["calls_in_a_step"], each["limits"]) for each in map(verdict_of, (model, doubled))] == [
        (1, []),
        (2, []),
    ]
    assert verdict_of(model, latent=(16, 2, 16, 16))["limits"] == ["as measured at a similar size"]
    assert "start_percent" in verdict_of(patched(wan.model, "native", start_percent=0.5))["limits"][0]
    assert "without the other node" in verdict_of(with_override(model, lambda run, *a, **k: run(*a, **k)))["limits"][0]
