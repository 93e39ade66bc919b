"""The models of ComfyUI's leading templates, narrow but with their quantised weights, LoRAs and sound."""

from dataclasses import replace

import comfy.supported_models
import pytest
import torch
from comfy_extras.nodes_easycache import EasyCacheNode

from sagepatch.cli.instruments.architectures import ARCHITECTURES
from support.host import SMALL, Fixture, compiled, patched, ran_compiled

NARROW = {  # Settings, latent, text and sound.
    "z-image-int8": (SMALL["z-image"].config, (16, 8, 8), (20, 64), None),
    "wan-2.2-fp8-lora": (SMALL["wan"].config, (16, 2, 8, 8), (20, 64), None),
    "h3-int8-lora": (SMALL["h3"].config, (24, 2, 8, 8), (20, 64), (32, 2, 8)),
    "ltx-2-fp8": (SMALL["ltx-2"].config, (128, 2, 4, 4), (20, 128), (8, 6, 16)),
}


@pytest.mark.parametrize("name", NARROW)
def test_it_gets_a_verdict_and_every_block_is_compiled(graphs, monkeypatch, name):
    full, (config, latent, text, audio) = ARCHITECTURES[name], NARROW[name]
    if not hasattr(comfy.supported_models, full.family):
        pytest.skip(f"this ComfyUI has no {full.family}")
    sizes = {"latent": latent, "text": text, "audio": audio, "lora_rank": min(full.lora_rank, 4)}
    monkeypatch.setitem(SMALL, name, replace(full, config={**full.config, **config}, **sizes))
    fixture = Fixture(name, torch.float32)
    sampled = fixture.sample(compiled(patched(fixture.model, "native")))
    assert sampled.compile["verdict"].get("moved", 1) < 0.02 and ran_compiled(sampled), sampled.log
    assert sampled.attention["calls"] and sampled.error_against(fixture.sample()) < 0.02
    cached = EasyCacheNode.execute(patched(fixture.model, "native"), 0.2, 0.15, 0.95, False)[0]
    assert "moved" in fixture.sample(cached, steps=1).attention["verdict"]  # The supervisor stands inside the cache.
