"""Whatever fails in a model call with our parts, the render ends as stock's would."""

import itertools

import comfy.ldm.wan.model
import pytest
import torch
from comfy.samplers import ksampler
from comfy_extras.nodes_easycache import EasyCacheNode

from sagepatch.attention.backends import NATIVE
from sagepatch.runtime.current import current
from sagepatch.runtime.ledger import Ledger
from support import planted as faults
from support.host import Fixture, compiled, listening, patched, ran_compiled, with_controlnet, with_override
from support.planted import Planted

TOLERANCE = 1e-4
FAULTS = {"gave NaN": lambda x: x * torch.nan, "raised ZeroDivisionError": lambda x: 1 / 0}
pytestmark = pytest.mark.usefixtures("only_native")


def failing_from(first_call, fault):
    """A graph that passes its check, and fails in the model from that call on."""
    calls = itertools.count(1)

    def run(graph, *inputs):
        outputs = graph(*inputs)
        return outputs if current.dry_run or next(calls) < first_call else [fault(x) for x in outputs]

    return lambda graph: lambda *inputs: run(graph, *inputs)


def with_post_cfg(model, function=lambda arguments: arguments["denoised"]):
    (model := model.clone()).set_model_sampler_post_cfg_function(function)
    return model


@pytest.mark.parametrize("around", ["nothing", "a function after guidance"])
@pytest.mark.parametrize("step", [1, 2, 4])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_graph_that_fails_from_a_later_call_on(wan, plant, graphs, fault, step, around):
    plant(Planted())
    graphs.backend, steps_seen = failing_from(3 * step - 1, FAULTS[fault]), []
    counting = with_post_cfg(wan.model, lambda arguments: steps_seen.append(None) or arguments["denoised"])
    sampled = wan.sample(compiled(patched(wan.model if around == "nothing" else counting, "planted")), steps=4)
    wan.assert_matches_stock(sampled, TOLERANCE, steps=4)
    assert f"Compile Model stepped aside: it {fault}" in sampled.log and sampled.compile["repeated_model_calls"] == 1
    assert not sampled.attention["stepped_aside"] and not sampled.attention["redone"] and "dtype" not in sampled.log
    assert ("begins again" in sampled.log) == (around == "nothing" and fault == "gave NaN" and step > 1)
    assert len(steps_seen) == (0 if around == "nothing" else 4)


def test_sampling_that_begins_again_draws_the_same_noise(wan, graphs, monkeypatch):
    monkeypatch.setattr("comfy.samplers.sampler_object", lambda _: ksampler("euler", {"s_churn": 1.0}))
    graphs.backend = failing_from(5, FAULTS["gave NaN"])
    sampled = wan.sample(compiled(wan.model), steps=4)
    assert "begins again" in sampled.log
    wan.assert_matches_stock(sampled, TOLERANCE, steps=4)


@pytest.mark.parametrize(("around", "reads"), [(lambda model: model, [1, 1, 2, 3]), (with_post_cfg, [1, 2, 3])])
def test_a_short_calls_scan_is_read_a_call_later_unless_other_code_is_around(wan, monkeypatch, around, reads):
    """Each entry is the number of scans that had been queued when one was read."""
    sent, seen, send, read = [], [], Ledger.send, Ledger.read
    monkeypatch.setattr(Ledger, "send", lambda ledger: sent.append(None) or send(ledger))
    monkeypatch.setattr(Ledger, "read", lambda ledger: seen.append(len(sent)) or read(ledger))
    wan.sample(around(patched(wan.model, "native")), steps=3)
    assert seen == reads


@pytest.mark.parametrize("cache_first", [False, True])
def test_a_step_cache_neither_keeps_the_damage_nor_sees_the_repeat(wan, graphs, cache_first):
    def cached(model):
        return EasyCacheNode.execute(model, 0.6, 0.0, 1.0, False)[0]

    graphs.backend = failing_from(5, FAULTS["gave NaN"])
    sampled = wan.sample(compiled(cached(wan.model)) if cache_first else cached(compiled(wan.model)), steps=10)
    expected = wan.sample(cached(wan.model), steps=10)
    assert sampled.compile["repeated_model_calls"] == 1 and "speed_up" in sampled.compile["verdict"]
    assert "until a node failed" in sampled.compile["verdict"]["limits"]
    assert sampled.error_against(expected) < TOLERANCE < expected.error_against(wan.sample(steps=10)) / 3


def with_a_cache_inside(fixture, monkeypatch):
    """As TeaCache: it replaces the forward, reuses the last result in every second call, and is emptied by sigma."""
    network, state = fixture.model.model.diffusion_model, {"sigma": 0}

    def emptying(apply_model, given):
        if (sigma := float(given["timestep"])) >= state["sigma"]:
            state.update(calls=0, result=None)
        state["sigma"] = sigma
        return apply_model(given["input"], given["timestep"], **given["c"])

    def caching(*args, **kwargs):
        state["calls"] += 1
        if state["calls"] % 2:
            state["result"] = None
            state["result"] = type(network).forward_orig(network, *args, **kwargs)
        return state["result"].clone()

    monkeypatch.setitem(vars(network), "forward_orig", caching)
    (model := fixture.model.clone()).set_model_unet_function_wrapper(emptying)
    return model


@pytest.mark.parametrize("first_call", [2, 5])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_cache_inside_the_model_that_kept_the_damage_loses_no_render(wan, graphs, monkeypatch, fault, first_call):
    uncached, model = wan.sample(steps=4), with_a_cache_inside(wan, monkeypatch)
    graphs.backend = failing_from(first_call, FAULTS[fault])
    sampled, expected = wan.sample(compiled(model), steps=4), wan.sample(model, steps=4)
    assert torch.equal(sampled.latent, expected.latent) and expected.error_against(uncached) > 0.01
    assert "sampling began again" in sampled.compile["stepped_aside"] and "dtype" not in sampled.log


def test_a_repeat_that_other_code_has_seen_is_owned_up_to(wan, graphs):
    model = with_override(wan.model, lambda attention, *args, **kwargs: attention(*args, **kwargs))
    graphs.backend = failing_from(5, FAULTS["gave NaN"])
    sampled = wan.sample(compiled(model))
    assert "an attention override from test_supervisor.py saw both calls" in sampled.compile["stepped_aside"]
    assert sampled.error_against(wan.sample()) < TOLERANCE and "begins again" not in sampled.log


def test_a_repeat_starts_from_untouched_inputs_and_draws_the_same_numbers(wan, graphs, monkeypatch):
    def scribbling(self, x, t, text, **options):
        return forward(self, x.add_(torch.randn_like(x)), t, text.mul_(2), **options)

    network = type(wan.model.model.diffusion_model)
    forward, graphs.backend = network.forward_orig, failing_from(2, FAULTS["gave NaN"])
    monkeypatch.setattr(network, "forward_orig", scribbling)
    sampled = wan.sample(compiled(wan.model))
    assert sampled.compile["repeated_model_calls"] == 1
    wan.assert_matches_stock(sampled, TOLERANCE)


def test_a_repeat_and_the_verdict_keep_their_controlnet(small, graphs):
    unet = small("sd15")
    graphs.backend, options = failing_from(6, FAULTS["gave NaN"]), {"conditions": with_controlnet(unet)}
    sampled = unet.sample(compiled(unet.model), **options)
    assert sampled.compile["repeated_model_calls"] == 1 and sampled.compile["verdict"]["moved"] < TOLERANCE
    assert sampled.error_against(unet.sample(**options)) < TOLERANCE < sampled.error_against(unet.sample()) / 3


def test_nan_from_one_of_torchs_kernels_is_not_blamed_on_the_model(wan, graphs, monkeypatch):
    run = type(NATIVE).run
    poisoned = lambda *given: (run(*given)[0] * (1 if current.dry_run else torch.nan), None)  # noqa: E731
    monkeypatch.setattr(type(NATIVE), "run", poisoned)
    sampled = wan.sample(compiled(patched(wan.model, "native")))
    assert torch.equal(sampled.latent, wan.sample().latent) and "dtype" not in sampled.log
    assert "gave NaN" in sampled.attention["stepped_aside"] and not sampled.compile["check_failed"]


def test_a_hidden_layer_that_a_patch_gives_another_dtype(graphs):
    wan = Fixture("wan", torch.float8_e4m3fn)
    wan.model.set_model_compute_dtype(torch.float32)
    layer = wan.model.model.diffusion_model.blocks[1].ffn[2]
    layer.forward = lambda x, own=layer.forward: own(x).bfloat16()
    sampled = wan.sample(compiled(wan.model))
    assert torch.equal(sampled.latent, wan.sample().latent) and "a layer turned" in sampled.compile["stepped_aside"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("backend", ["planted", "native"])
@pytest.mark.parametrize("repaired", [False, True])
def test_the_models_own_nan_gets_a_note_and_stocks_result(small, plant, graphs, backend, dtype, repaired):
    def overflowing(attention, q, k, v, **kwargs):
        return attention(q, k, torch.cat([v[:1] * torch.inf, v[1:]]), **kwargs)

    def from_the_sound_half(arguments):
        return torch.where(arguments["denoised"].isfinite(), arguments["denoised"], arguments["cond_denoised"])

    plant(Planted())
    wan = small("wan", dtype)
    model = with_override(with_post_cfg(wan.model, from_the_sound_half) if repaired else wan.model, overflowing)
    sampled, expected = wan.sample(compiled(patched(model, backend)), cfg=3.0), wan.sample(model, cfg=3.0)
    torch.testing.assert_close(sampled.latent, expected.latent, rtol=0, atol=0, equal_nan=True)
    assert sampled.latent.isfinite().all() == repaired and sampled.log.count("or its inputs failed") == 1
    assert not sampled.attention["redone"] and not sampled.compile["check_failed"]


def test_a_fault_lasts_for_one_run_of_one_model(wan, graphs):
    fault = FAULTS["gave NaN"]
    graphs.backend, other = failing_from(2, lambda x: fault(x)), Fixture("wan")
    assert wan.sample(compiled(wan.model)).compile["stepped_aside"]
    fault = torch.clone
    assert ran_compiled(other.sample(compiled(other.model))) and ran_compiled(wan.sample(compiled(wan.model)))


def test_a_lost_gpu_is_not_asked_again(wan, plant):
    def lose_the_gpu(out, call, number):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    planted = plant(Planted(fault=faults.from_call(8, lose_the_gpu)))
    with pytest.raises(RuntimeError, match="illegal"):
        wan.sample(patched(wan.model, "planted"))
    assert len(planted.handed) == 8


@pytest.mark.parametrize("error", [ValueError("their own"), torch.OutOfMemoryError("CUDA out of memory")], ids=repr)
def test_another_packs_own_error_ends_the_run_in_its_step(wan, error):
    sigmas = []

    def failing(attention, *args, **kwargs):
        sigmas.append(float(kwargs["transformer_options"]["sigmas"]))
        if len(set(sigmas)) == 3:
            raise error
        return attention(*args, **kwargs)

    with pytest.raises(type(error)), listening() as records:
        wan.sample(patched(with_override(wan.model, failing), "native"), steps=4)
    log = "\n".join(record.getMessage() for record in records)
    assert sigmas == sorted(sigmas, reverse=True) and "fails without SagePatch too" in log and "not affected" not in log


@pytest.fixture
def caching(monkeypatch):
    """A Wan that keeps its outputs on itself and uses them again, as HiDream-O1 does with its prompt's keys."""
    wan = Fixture("wan")
    network, forward = wan.model.model.diffusion_model, comfy.ldm.wan.model.WanModel.forward_orig
    network.kept = []

    def keeping(self, *args, **kwargs):
        out = forward(self, *args, **kwargs)
        self.kept = [*self.kept, out]
        return out + self.kept[0] + self.kept[max(-2, -len(self.kept))]

    monkeypatch.setattr(type(network), "forward_orig", keeping)
    monkeypatch.setattr("sagepatch.nodes.host.others._in_class", lambda _: None)  # It stands for ComfyUI's own code.
    return wan, network


@pytest.mark.parametrize("first_call", [1, 5, 100], ids=["repeated", "begun again", "only compared"])
def test_what_a_model_keeps_on_itself_is_put_back(caching, graphs, first_call):
    (wan, network), graphs.backend = caching, failing_from(first_call, FAULTS["gave NaN"])
    expected, network.kept = wan.sample(steps=3), []
    sampled = wan.sample(compiled(wan.model), steps=3)
    assert sampled.error_against(expected) < TOLERANCE and len(network.kept) == 3
    assert ("begins again" in sampled.log) == (first_call == 5) and ran_compiled(sampled) == (first_call == 100)
