"""The short ways through a linear layer, with ComfyUI's real pager."""

import re

import pytest
import torch

from sagepatch.cli.harness.server import Server
from sagepatch.cli.harness.workflows import compile_node, keep_node, sampling_workflow

pytestmark = pytest.mark.gpu

SPY_AND_LORA = """
import logging
from dataclasses import replace
import comfy.model_management
import comfy.ops
import torch
from comfy.patcher_extension import WrappersMP
from sagepatch.cli.instruments.architectures import ARCHITECTURES
from sagepatch.cli.instruments.random_models import with_random_lora
from sagepatch.nodes.host import dynamic_vram

ARCHITECTURES["fp8-wan"] = replace(ARCHITECTURES["demo-wan"], weight_dtype=torch.float8_e4m3fn, latent=(16, 4, 32, 32))
same_bits = dynamic_vram._same_bits
dynamic_vram._same_bits = lambda *both: logging.info("shortcut agrees: %s", same_bits(*both)) or same_bits(*both)

class Lora:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"model": ("MODEL",), "seed": ("INT",)}})
    RETURN_TYPES, FUNCTION = ("MODEL",), "apply"

    def apply(self, model, seed):
        return (with_random_lora(model, 16, seed) if seed else model,)

ARCHITECTURES["bf16-wan"] = replace(ARCHITECTURES["fp8-wan"], weight_dtype=torch.bfloat16)
fetch, fetches, through = comfy.ops.cast_modules_with_vbar, [], dynamic_vram.Shortcuts.through
comfy.ops.cast_modules_with_vbar = lambda *given, **named: fetches.append(1) or fetch(*given, **named)

buffer_of, turns = comfy.model_management.get_aimdo_cast_buffer, []

def buffer_after_a_delay(stream, device):
    # Holds up the copies in one model call and the products in the next, so that a missing wait shows.
    with torch.cuda.stream(stream if len(turns) % 2 else None):
        torch.cuda._sleep(10_000_000 * bool(turns))
    return buffer_of(stream, device)

comfy.model_management.get_aimdo_cast_buffer = buffer_after_a_delay

def without_room(executor, *args, **kwargs):
    for pages in executor.class_obj.dynamic_vbars.values():
        pages.free_memory(2**40)
        pages.set_watermark(0)
    fetches.clear()
    turns.append(1)
    out = executor(*args, **kwargs)
    logging.info("the host fetched %d", len(fetches))
    return out

class NoRoom(Lora):
    INPUT_TYPES = classmethod(lambda cls: {"required": {"model": ("MODEL",), "shortcuts": ("BOOLEAN",)}})

    def apply(self, model, shortcuts):
        dynamic_vram.Shortcuts.through = through if shortcuts else lambda self, layer: layer.forward
        model = model.clone()
        model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "no room", without_room)
        return (model,)

NODE_CLASS_MAPPINGS = {"Lora": Lora, "NoRoom": NoRoom}
"""


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path)
    (tmp_path / "spy").mkdir()
    (tmp_path / "spy" / "__init__.py").write_text(SPY_AND_LORA)
    server.add_pack(tmp_path / "spy")
    return server


def test_resident_fp8_weights_with_changing_loras(server):
    def twice(seed, *patches):
        """The host rounds a LoRA into the weights during the first run."""
        return [server.run(sampling_workflow("fp8-wan", [("Lora", {"seed": seed}), *patches])) for _ in range(2)]

    with server:
        ours = [twice(seed, compile_node(), keep_node()) for seed in (1, 2, 0)]
        stock_first, stock = zip(*(twice(seed) for seed in (1, 2, 0)), strict=True)
    assert "prepared for dynamic VRAM" in ours[0][0].log
    assert [first.compile["graphs"] for first, _ in ours] == [1, 0, 0]
    for number, (first, second) in enumerate(ours):
        for outcome in (first, second):
            assert "shortcut agrees: True" in outcome.log and "shortcut agrees: False" not in outcome.log, outcome.log
            assert not outcome.compile["eager_calls"]
        assert first.error_against(stock_first[number]) < first.error_against(stock_first[number - 1]) / 3
        assert second.error_against(stock[number]) < min(0.015, second.error_against(stock[number - 1]) / 3)


@pytest.mark.parametrize("model", ["fp8-wan", "bf16-wan"])
def test_weights_without_room_give_the_hosts_bits_with_changing_loras(server, model):
    def run(seed, shortcuts):
        patches = [("Lora", {"seed": seed}), compile_node(), keep_node(), ("NoRoom", {"shortcuts": shortcuts})]
        outcome = server.run(sampling_workflow(model, patches, steps=3))
        assert outcome.compile["compiled_calls"] and not outcome.compile["eager_calls"], outcome.log
        return outcome.latent, int(re.findall(r"the host fetched (\d+)", outcome.log)[-1])

    with server:
        ours, hosts = ([run(seed, shortcuts) for seed in (1, 2, 0)] for shortcuts in (True, False))
    assert not torch.equal(ours[0][0], ours[1][0])
    for (latent, fetches), (hosts_latent, hosts_fetches) in zip(ours, hosts, strict=True):
        assert torch.equal(latent, hosts_latent) and fetches < hosts_fetches / 2
