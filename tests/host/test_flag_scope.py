"""What the flag leaves exact. tests/server has the flag on a real command line."""

from types import SimpleNamespace

import comfy.ldm.modules.attention as host
import comfy.ops
import comfy.sampler_helpers
import torch
from comfy.ldm.lumina.controlnet import ZImage_Control
from comfy.ldm.supir.supir_patch import SUPIRPatch
from comfy_extras.nodes_model_patch import ZImageControlPatch

from sagepatch.attention import recording
from sagepatch.attention.backends import BACKENDS
from support.host import kept, with_controlnet, with_override
from support.planted import Planted


def test_controlnets_and_whatever_runs_outside_the_model_stay_exact(small, plant, take_over):
    unet, planted = small("sd15"), plant(Planted())
    assert "sageattention is not installed, so --use-sage-attention uses SagePatch's own" in take_over("planted")
    assert unet.sample(kept(unet.model), conditions=with_controlnet(unet)).attention["calls"] == {"planted": 12}
    with recording() as report:  # As a VAE or a text encoder calls it.
        host.optimized_attention(*torch.randn(3, 1, 200, 64), 2)
    assert not report.calls and len(planted.handed) == 12


def test_a_bad_setting_is_named_and_ignored(wan, take_over):
    assert "SAGEPATCH_LAUNCH_FLAG is ignored. Unknown backend 'fastest'" in take_over("fastest")
    assert sum(wan.sample(kept(wan.model)).attention["calls"].values()) == 12


def test_a_controlnet_that_runs_as_a_patch_stays_exact(small, plant, take_over):
    fixture, size = small("z-image"), {"latent": (16, 32, 32), "steps": 1}
    network = ZImage_Control(dim=256, n_heads=2, n_kv_heads=2, operations=comfy.ops.manual_cast).requires_grad_(False)
    for weight in network.parameters():
        weight.normal_(0, 0.1)
    vae = SimpleNamespace(spacial_compression_encode=lambda: 8, encode=lambda picture: torch.ones(1, 16, 32, 32))
    patch = ZImageControlPatch(SimpleNamespace(model=network), vae, torch.zeros(1, 256, 256, 3), 1.0)
    patch.models, controlled = list, fixture.model.clone()
    controlled.set_model_double_block_patch(patch)
    plant(Planted())
    take_over("planted")
    plain, sampled = fixture.sample(kept(fixture.model), **size), fixture.sample(controlled, **size)
    assert sampled.attention["calls"] == plain.attention["calls"] and sampled.error_against(plain) > 0.001


def test_a_controlnet_whose_patches_are_methods_stays_exact(small, plant, take_over):
    unet, planted, calls = small("sd15"), plant(Planted()), []

    def control(*_):
        calls.append(host.optimized_attention(*torch.randn(3, 1, 333, 64), 1))
        return [None] * 3

    def adapter(features, x, other=None, control_scale=1):
        return x if other is None else torch.cat([other, x], 1)

    network, controlled = SimpleNamespace(model=SimpleNamespace(control_model=control)), unet.model.clone()
    SUPIRPatch(network, [adapter] * 3, torch.zeros(1, 4, 10, 10), 1.0, 1.0).register(controlled)
    take_over("planted")
    assert unet.sample(controlled).attention["calls"] == {"planted": 12} and len(planted.handed) == 12 and calls


def test_an_override_that_falls_back_without_its_options(wan, plant, take_over):
    plant(Planted())
    take_over("planted")
    other = with_override(wan.model, lambda _, q, k, v, heads, **__: host.optimized_attention(q, k, v, heads))
    assert wan.sample(other).attention["calls"] == {"planted": 12}


def test_without_triton_it_shows_the_way_to_the_installer(wan, take_over, monkeypatch):
    monkeypatch.setattr(BACKENDS["triton_int8"], "library_problems", lambda device: ["triton is not installed"])
    take_over("")
    assert "Triton is missing or cannot compile" in wan.sample().log
