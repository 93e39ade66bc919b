"""Planted faults, eager and compiled: the latent stays right and the report names the backend."""

from unittest.mock import Mock

import pytest
import torch
from comfy.model_management import InterruptProcessingException
from comfy_extras.nodes_easycache import EasyCacheNode
from comfy_extras.nodes_flux import FluxKVCache

from sagepatch.attention import crashes, selection, site
from sagepatch.runtime.current import current
from support import planted as faults
from support.host import compiled, listening, patched, ran_compiled, with_override
from support.planted import Planted
from support.tensors import DEVICE

CALLS_A_STEP, TOLERANCE, FP16_TOLERANCE = 6, 1e-4, 2e-3
STEP_3 = 2 * CALLS_A_STEP + 1
FAULTS = {
    "noise": (faults.noise, "was more than 5% off", "native"),
    "NaN from step 3 on": (faults.from_call(STEP_3, faults.nan), "gave NaN or infinity", "native"),
    "one head": (faults.one_head, "was more than 5% off", "native"),
    "last rows": (faults.last_rows, "was more than 5% off", "native"),
    "raising": (faults.raising, "raised RuntimeError: no kernel image is available", "native"),
    "out of memory": (faults.out_of_memory, "ran out of memory", "native"),
    "out of memory at first": (faults.out_of_memory_with_two_heads, "ran out of memory", "planted in head groups"),
}
pytestmark = pytest.mark.usefixtures("only_native")


def with_blocks_cached(model, first):
    kept = {}
    for block in range(first, 3):

        def once(arguments, extra, block=block):
            return kept.get(block) or kept.setdefault(block, extra["original_block"](arguments))

        model.set_model_patch_replace(once, "dit", "double_block", block)
    return model


@pytest.mark.parametrize("compile_it", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("case", FAULTS)
def test_the_fault_is_repaired_and_named(wan, plant, graphs, case, compile_it):
    fault, words, replacement = FAULTS[case]
    plant(Planted(fault=fault))
    model = patched(wan.model, "planted")
    sampled = wan.sample(compiled(model, fullgraph=True) if compile_it else model, steps=4)
    wan.assert_matches_stock(sampled, TOLERANCE, steps=4)
    last = sampled.attention["redone"][-1]
    assert (last["backend"], last["fault"], last["replacement"]) == ("planted", words, replacement)
    assert f"planted {words} in block" in sampled.log and f"Redone with {replacement}." in sampled.log
    assert sampled.attention["repeated_model_calls"] == 0
    assert not compile_it or (ran_compiled(sampled) and len(graphs) == 1)


@pytest.mark.parametrize("compile_it", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("case", FAULTS)
def test_in_16_bits_the_gpu_repairs_it(small, plant, graphs, case, compile_it):
    wan, (fault, words, replacement) = small("wan", torch.float16), FAULTS[case]
    plant(Planted(fault=fault))
    model = patched(wan.model, "planted")
    sampled = wan.sample(compiled(model, fullgraph=True) if compile_it else model, steps=4)
    wan.assert_matches_stock(sampled, FP16_TOLERANCE, steps=4)
    assert f"planted {words} in block" in sampled.log and f"Redone with {replacement}." in sampled.log
    assert sampled.attention["repeated_model_calls"] == 0
    assert not compile_it or (ran_compiled(sampled) and len(graphs) == 1)


def test_in_16_bits_a_failing_layer_leaves_its_kernel_at_its_next_call(small, plant):
    wan = small("wan", torch.float16)
    plant(Planted(fault=lambda out, call, n: faults.noise(out, call, n) if call.keys == 20 else out))
    report = wan.sample(patched(wan.model, "planted"), steps=3).attention
    assert report["calls"] == {"planted": 9 + 3, "native": 6}
    assert report["redone"][0]["layers"] == [f"block {block}, call 2" for block in range(3)]
    assert report["checked_calls"] == CALLS_A_STEP and 0 < report["worst_error"] < FP16_TOLERANCE


def test_in_16_bits_two_faulty_kernels_are_not_blamed_on_the_compiler(small, plant, graphs, monkeypatch):
    wan, sizes = small("wan", torch.float16), {"latent": (16, 3, 14, 16), "text": (128, 64), "steps": 3}
    plant(Planted(fault=faults.noise))
    plant(Planted("safer", faults.noise, "high"))
    faults.slow_down_native(monkeypatch, 0.03)
    first, second = (wan.sample(compiled(patched(wan.model, "planted")), **sizes) for _ in range(2))
    assert ran_compiled(first) and torch.equal(first.latent, second.latent)
    assert first.attention["calls"] == {"planted": 6, "safer": 6, "native": 6}
    wan.assert_matches_stock(first, FP16_TOLERANCE, **sizes)


def test_in_16_bits_nan_from_a_miscompiled_block_is_not_blamed_on_the_model(small, plant, graphs):
    wan = small("wan", torch.float16)
    plant(Planted())
    poisoned = lambda x: x * torch.nan if torch.is_tensor(x) and x.ndim == 3 else x  # noqa: E731
    graphs.backend = lambda graph: lambda *inputs: graph(*map(poisoned, inputs))
    sampled = wan.sample(compiled(patched(wan.model, "planted")))
    assert sampled.compile["check_failed"] and not sampled.attention["notes"] and not sampled.attention["redone"]
    wan.assert_matches_stock(sampled, FP16_TOLERANCE)


def test_in_16_bits_a_cancelled_run_still_names_the_faulty_kernel(small, plant):
    wan = small("wan", torch.float16)
    plant(Planted(fault=faults.noise))
    with listening() as records, pytest.raises(InterruptProcessingException):
        wan.sample(patched(wan.model, "planted"), callback=Mock(side_effect=InterruptProcessingException))
    assert "planted was more than 5% off in block 0" in records[-1].getMessage()


def test_in_16_bits_neither_a_step_cache_nor_nan_to_num_keeps_damage(small, plant):
    def hiding_and_cached(model):
        hiding = with_override(model, lambda attention, *args, **kwargs: attention(*args, **kwargs).nan_to_num())
        return EasyCacheNode.execute(hiding, 0.6, 0.0, 1.0, False)[0]

    wan = small("wan", torch.float16)
    plant(Planted(fault=faults.from_call(CALLS_A_STEP + 2, lambda out, call, number: out * torch.nan)))
    sampled = wan.sample(hiding_and_cached(patched(wan.model, "planted")), steps=10)
    assert sampled.error_against(wan.sample(hiding_and_cached(wan.model), steps=10)) < FP16_TOLERANCE
    assert "planted gave NaN or infinity" in sampled.log and sampled.attention["repeated_model_calls"] == 0


def test_only_the_failing_layers_leave_the_fast_kernel_and_only_for_that_run(wan, plant):
    backend = plant(Planted(fault=lambda out, call, n: faults.noise(out, call, n) if call.keys == 20 else out))
    model = patched(wan.model, "planted")
    sampled = wan.sample(model, steps=3)
    assert sampled.attention["calls"] == {"planted": 9, "native": 9} and len(backend.handed) == 9 + 3
    assert sampled.attention["redone"][0]["layers"] == [f"block {block}, call 2" for block in range(3)]
    backend.fault = None
    assert wan.sample(model).attention["calls"] == {"planted": 12}


def test_the_next_safer_backend_comes_before_exact_attention(wan, plant, monkeypatch):
    plant(Planted(fault=faults.noise))
    plant(Planted("safer", grade="high"))
    faults.slow_down_native(monkeypatch, 0.03)
    sampled = wan.sample(patched(wan.model, "planted"), latent=(16, 3, 14, 16), text=(128, 64))
    assert sampled.attention["calls"] == {"safer": 12}


def test_a_layer_that_goes_wrong_later_is_caught_at_its_next_check(wan, plant):
    plant(Planted(fault=faults.from_call(2 * CALLS_A_STEP, faults.noise)))
    assert len(wan.sample(patched(wan.model, "planted"), steps=20).attention["redone"][0]["layers"]) == CALLS_A_STEP


def test_nan_is_caught_even_where_the_model_hides_it(wan, plant):
    plant(Planted(fault=faults.from_call(STEP_3, lambda out, call, number: out * torch.nan)))
    hiding = with_override(wan.model, lambda attention, *args, **kwargs: attention(*args, **kwargs).nan_to_num())
    sampled = wan.sample(patched(hiding, "planted"), steps=4)
    wan.assert_matches_stock(sampled, TOLERANCE, steps=4)
    assert sampled.attention["redone"]


@pytest.mark.parametrize("cache_first", [False, True])
def test_a_step_cache_never_keeps_a_damaged_result(wan, plant, cache_first):
    def cached(model):
        return EasyCacheNode.execute(model, 0.6, 0.0, 1.0, False)[0]

    backend = plant(Planted(fault=faults.from_call(CALLS_A_STEP + 2, faults.nan)))
    model = patched(cached(wan.model), "planted") if cache_first else cached(patched(wan.model, "planted"))
    sampled, expected = wan.sample(model, steps=10), wan.sample(cached(wan.model), steps=10)
    assert sampled.attention["redone"] and backend.handed
    assert sampled.error_against(expected) < TOLERANCE < expected.error_against(wan.sample(steps=10)) / 3


def test_nan_in_an_early_layer_does_not_use_up_the_first_check_of_later_ones(wan, plant):
    def fault(out, call, number):
        if call.keys == 20:
            return faults.noise(out, call, number)
        return out * torch.nan if current.attention.block == 0 else out

    plant(Planted(fault=fault))
    wan.assert_matches_stock(wan.sample(patched(wan.model, "planted")), TOLERANCE)


def test_both_halves_of_guidance_are_checked_in_the_first_step(wan, plant):
    apart, halves = wan.model.clone(), []

    def one_by_one(apply_model, arguments):
        def half(index):
            halves.append(index)
            conditions = {name: x[index, None] if torch.is_tensor(x) else x for name, x in arguments["c"].items()}
            return apply_model(arguments["input"][index, None], arguments["timestep"][index, None], **conditions)

        return torch.cat([half(0), half(1)])

    apart.set_model_unet_function_wrapper(one_by_one)
    plant(Planted(fault=lambda out, call, number: faults.noise(out, call, number) if halves[-1] else out))
    wan.assert_matches_stock(wan.sample(patched(apart, "planted"), cfg=4.0), TOLERANCE, cfg=4.0)


@pytest.mark.parametrize("faulty", [1, 5], ids=["while it fills", "once it is full"])
def test_flux_kv_cache_never_keeps_damaged_keys(small, plant, faulty):
    flux = small("flux2")
    plant(Planted(fault=lambda out, call, number: out * torch.nan if number == faulty else out))
    cached = FluxKVCache.execute(flux.model)[0]
    options = {"conditions": {"reference_latents": [torch.randn(1, 128, 8, 8)]}, "steps": 3}
    sampled, expected = flux.sample(patched(cached, "planted"), **options), flux.sample(cached, **options)
    assert sampled.error_against(expected) < TOLERANCE < expected.error_against(flux.sample(**options)) / 3
    assert sampled.attention["repeated_model_calls"] == 0 and sampled.attention["redone"]


@pytest.mark.parametrize("backend", ["planted", "auto"], ids=["while sampling", "while measuring"])
def test_a_kernel_that_lost_the_gpu_is_left_out_at_the_next_start(wan, plant, backend):
    def lose_the_gpu(out, call, number):
        raise RuntimeError("CUDA error: unspecified launch failure")

    planted = plant(Planted(fault=lose_the_gpu, grade="exact"))
    with listening() as records, pytest.raises(RuntimeError, match="launch failure"):
        wan.sample(patched(wan.model, backend))
    assert "GPU" in crashes.earlier_crash(planted, DEVICE) and not any("hook" in r.getMessage() for r in records)
    selection.forget()
    assert wan.sample(patched(wan.model, "auto")).attention["calls"] == {"native": 12}


def test_a_kernel_that_was_short_of_memory_while_timed_is_named_and_timed_once_more(wan, plant, monkeypatch):
    planted = plant(Planted(fault=faults.out_of_memory))
    faults.slow_down_native(monkeypatch, 0.02)
    model, sizes = patched(wan.model, "auto"), {"latent": (16, 3, 14, 16), "steps": 1}
    assert "planted ran out of memory while it was timed" in wan.sample(model, **sizes).log
    planted.fault = None
    assert "planted" in wan.sample(model, **sizes).attention["calls"]

    planted.fault, sizes["latent"] = faults.out_of_memory, (16, 9, 14, 16)
    assert ["while it was timed" in wan.sample(model, **sizes).log for _ in range(3)] == [True, True, False]


def test_a_kernel_must_gain_more_than_checking_it_costs(wan, plant, monkeypatch):
    plant(Planted())
    faults.slow_down_native(monkeypatch, 0.02)
    model, sizes = patched(wan.model, "auto"), {"latent": (16, 3, 14, 16), "text": (128, 64), "steps": 1}
    assert list(wan.sample(model, **sizes).attention["calls"]) == ["planted"]
    monkeypatch.setattr(site, "WAITING_MS", 200.0)
    assert list(wan.sample(model, **sizes).attention["calls"]) == ["native"]
    assert list(wan.sample(patched(wan.model, "planted"), **sizes).attention["calls"]) == ["planted"]


def test_a_model_that_asks_for_precision_gets_it_while_sampling(wan, plant):
    planted = plant(Planted())
    asking = with_override(wan.model, lambda attention, *a, **k: attention(*a, **k, low_precision_attention=False))
    assert wan.sample(patched(asking, "planted")).attention["calls"] == {"native": 12} and not planted.handed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["by Python", "by the GPU"])
@pytest.mark.parametrize("first_cached", [0, 1])
def test_a_cache_inside_the_model_keeps_no_damage(small, plant, dtype, first_cached):
    wan = small("wan", dtype)
    plant(Planted(fault=faults.from_call(3, faults.nan)))
    sampled = wan.sample(with_blocks_cached(patched(wan.model, "planted"), first_cached), steps=1)
    wan.assert_matches_stock(sampled, FP16_TOLERANCE, steps=1)
    assert "planted gave NaN or infinity in block 1" in sampled.log


@pytest.mark.parametrize("compile_it", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["by Python", "by the GPU"])
@pytest.mark.parametrize("fault", [faults.nan, faults.raising])
def test_a_patch_that_counts_its_calls_sees_no_more_for_a_fault(small, plant, graphs, fault, dtype, compile_it):
    """As a step cache inside the model tells one half of guidance from the other."""

    def every_second_call(arguments, extra):
        calls.append(None)
        return {"img": extra["original_block"](arguments)["img"] * (1 + len(calls) % 2)}

    wan, calls = small("wan", dtype), []
    plant(Planted(fault=faults.from_call(CALLS_A_STEP + 2, fault)))
    (edited := wan.model.clone()).set_model_patch_replace(every_second_call, "dit", "double_block", 1)
    model = patched(edited, "planted")
    sampled = wan.sample(compiled(model) if compile_it else model, steps=4)
    assert len(calls) == 4 and sampled.attention["redone"] and sampled.attention["calls"]["planted"]
    expected = wan.sample(edited, steps=4)
    assert sampled.error_against(expected) < FP16_TOLERANCE < expected.error_against(wan.sample(steps=4)) / 3
