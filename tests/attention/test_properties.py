"""Seeded random calls against float64, for every backend that this machine has."""

import pytest
import torch

from sagepatch.attention.backends import NATIVE
from sagepatch.attention.kernels import launch
from sagepatch.attention.kernels.tiles import portable_tiles
from support.mma import MMA_VARIANTS
from support.random_calls import check_random_call
from support.tensors import OWN, present_backends


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("backend", present_backends())
def test_random_calls(backend, seed):
    check_random_call(backend, seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("backend", [name for name in OWN if name in present_backends()])
def test_random_calls_with_the_tiles_of_an_rtx_40(fresh_cache, monkeypatch, backend, seed):
    def one_in_turn(call, capability, fp8):
        offered = portable_tiles((8, 9), call.head_dim, fp8, launch.TRITON)
        return (offered[seed % len(offered)],)

    monkeypatch.setattr(launch, "tiles_for", one_in_turn)
    check_random_call(backend, seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("backend", MMA_VARIANTS, indirect=True)
def test_random_calls_with_the_other_forms_of_the_mma_kernel(backend, seed):
    check_random_call(backend, seed, mma=True)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("kernel", ["cudnn", "efficient"])
def test_random_calls_with_one_of_torchs_kernels_as_on_windows(fresh_cache, monkeypatch, kernel, seed):
    variants = NATIVE.variants
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda params: False)
    monkeypatch.setattr(NATIVE, "variants", lambda call: (kernel,) if kernel in variants(call) else variants(call)[-1:])
    check_random_call("native", seed)
