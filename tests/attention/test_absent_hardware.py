"""Backends for cards and builds that the tests lack. Stand-in libraries have the real signatures and known traps."""

import sys
import types

import pytest
import torch

from sagepatch.attention import attend, recording
from sagepatch.attention.backends import BACKENDS, base
from sagepatch.attention.kernels.reference import reference_attention
from support.random_calls import check_random_call
from support.tensors import DEVICE, error, qkv


def exact(q, k, v, scale, causal):
    out, lse = reference_attention(q, k, v, None, scale, causal, torch.float32)
    return out.to(q.dtype), lse


def flash2(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, return_attn_probs=False):
    assert dropout_p == 0
    out, lse = exact(q, k, v, softmax_scale, causal)
    return (out, lse, None) if return_attn_probs else out


def flash4(q, k, v, qv=None, softmax_scale=None, causal=False, return_lse=False):
    assert qv is None
    out, lse = exact(q, k, v, softmax_scale, causal)
    return out, lse if return_lse else None


def sage3(q, k, v, attn_mask=None, is_causal=False, per_block_mean=True, **ignored):
    k -= k.mean(2, keepdim=True)
    return exact(*(x.transpose(1, 2) for x in (q, k, v)), None, is_causal)[0].transpose(1, 2)


LIBRARIES = {
    "flash2": ("flash_attn", {"flash_attn_func": flash2}),
    "flash4": ("flash_attn.cute", {"flash_attn_func": flash4}),
    "sage3": ("sageattn3", {"sageattn3_blackwell": sage3}),
}


@pytest.fixture
def install(fresh_cache, monkeypatch):
    def as_module(name, functions):
        module = types.ModuleType(name)
        vars(module).update(functions, __file__=None)
        monkeypatch.setitem(sys.modules, name, module)

    return as_module


def on_generation(monkeypatch, generation):
    monkeypatch.setattr(base, "nvidia_generation", lambda device: generation)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.mark.parametrize("backend", LIBRARIES)
def test_the_wrapper_makes_up_for_the_traps(install, monkeypatch, backend):
    install(*LIBRARIES[backend])
    monkeypatch.setattr(BACKENDS[backend], "device_problems", lambda device: [])
    for seed in range(12):
        check_random_call(backend, seed)


def test_sage_3_is_opt_in(install, monkeypatch):
    install(*LIBRARIES["sage3"])
    monkeypatch.setattr(BACKENDS["sage3"], "device_problems", lambda device: [])
    monkeypatch.setattr(BACKENDS["sage3"], "needs_gpu", False)
    calls = []
    monkeypatch.setattr(
        sys.modules["sageattn3"], "sageattn3_blackwell", lambda *a, **k: calls.append(1) or sage3(*a, **k)
    )
    tensors = qkv()
    with recording():
        assert error(attend(*tensors), *tensors) < 0.05 and not calls
        attend(*tensors, precision="fast")
    assert calls


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        (0, set()),
        (70, set()),
        (75, {"sage", "sage_fp16_triton"}),
        (86, {"triton_int8", "sage", "sage_fp16_cuda", "sage_fp16_triton", "flash3"}),
        (89, {"triton_int8", "triton_fp8", "sage", "sage_fp16_cuda", "sage_fp16_triton", "sage_fp8_cuda", "flash3"}),
        (120, {"triton_int8", "triton_fp8", "sage", "sage_fp8_cuda", "sage3"}),
    ],
)
def test_a_kernel_is_never_launched_on_a_card_that_it_would_crash_on(monkeypatch, generation, expected):
    on_generation(monkeypatch, generation)
    watched = {
        "triton_int8",
        "triton_fp8",
        "sage",
        "sage_fp16_cuda",
        "sage_fp16_triton",
        "sage_fp8_cuda",
        "flash3",
        "sage3",
    }
    assert {name for name in watched if not BACKENDS[name].device_problems(DEVICE)} == expected
    assert bool(BACKENDS["triton_int8_pv"].device_problems(DEVICE)) == (generation < 80)


def test_amd_is_told_plainly_and_keeps_kitchen_and_native(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    card = torch.device("cuda", 0)
    assert {name for name, backend in BACKENDS.items() if not backend.device_problems(card)} == {"native", "kitchen"}
    assert "the model runs on an AMD GPU" in BACKENDS["triton_int8"].problems(card)[0]


def test_flash_attention_4_alone_does_not_pass_for_2(install, monkeypatch):
    install("flash_attn", {})
    on_generation(monkeypatch, 89)
    assert "has no flash_attn_func" in BACKENDS["flash2"].problems(DEVICE)[0]


def test_a_library_that_fails_to_import_is_told_from_a_missing_one(tmp_path, monkeypatch):
    on_generation(monkeypatch, 120)
    assert "sageattn3 is not installed" in BACKENDS["sage3"].problems(DEVICE)[0]
    (tmp_path / "sageattn3.py").write_text("raise OSError('DLL load failed')")
    monkeypatch.syspath_prepend(tmp_path)
    assert "fails to import (OSError: DLL load failed)" in BACKENDS["sage3"].problems(DEVICE)[0]
