"""A compiled model call, or a new graph's check, runs out of memory with ComfyUI's real allocator and pager."""

import re

import pytest

from sagepatch.cli.harness.server import Server
from sagepatch.cli.harness.workflows import compile_node, keep_node, sampling_workflow
from sagepatch.compile_patches.failures import NO_ROOM

pytestmark = pytest.mark.gpu

SHORTAGE = """
import itertools
import logging
from dataclasses import replace
import comfy.model_patcher
import torch
from comfy.patcher_extension import WrappersMP
from sagepatch.cli.instruments.architectures import ARCHITECTURES
from sagepatch.compile_patches import checked_graph, compiler

for name, dtype in (("fp8", torch.float8_e4m3fn), ("bf16", torch.bfloat16)):
    ARCHITECTURES[name] = replace(ARCHITECTURES["demo-wan"], weight_dtype=dtype, latent=(16, 8, 60, 104), lora_rank=16)
PLACES = {"pager": (comfy.model_patcher.LowVramPatch, "__call__"), "comparison": (checked_graph, "distance")}
PLACES["lora"] = torch, "mm"

def asking_too_much(function, fails_at):
    calls = itertools.count()

    def asking(*args, **kwargs):
        result = function(*args, **kwargs)
        if next(calls) == fails_at:
            torch.empty(2**40, dtype=torch.uint8, device="cuda")
        return result

    return asking

class Shortage:
    INPUTS = {"model": ("MODEL",), "place": ("STRING",), "limit": ("FLOAT",)}
    INPUT_TYPES = classmethod(lambda cls: {"required": cls.INPUTS})
    RETURN_TYPES, FUNCTION = ("MODEL",), "apply"

    def apply(self, model, place, limit):
        def sample(executor, guider, *args):
            compiler.forget()
            (pages,) = guider.model_patcher.model.dynamic_vbars.values()
            pages.free_memory(2**40)
            pages.prioritize()
            owner, name = PLACES.get(place, (checked_graph, "distance"))
            own = getattr(owner, name)
            setattr(owner, name, asking_too_much(own, {"pager": 2, "lora": 2, "comparison": 0}.get(place)))
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1] or 1.0)
            try:
                return executor(guider, *args)
            finally:
                setattr(owner, name, own)
                torch.cuda.set_per_process_memory_fraction(1.0)
                left = sum(hasattr(layer, "_prefetch") for layer in guider.model_patcher.model.modules())
                logging.info("half fetched: %d, pinned: %d", left, sum(page >> 1 for page in pages.get_residency()))

        model = model.clone()
        model.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, "shortage", sample)
        return (model,)

NODE_CLASS_MAPPINGS = {"Shortage": Shortage}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(folder := tmp_path_factory.mktemp("server"))
    (folder / "shortage").mkdir()
    (folder / "shortage" / "__init__.py").write_text(SHORTAGE)
    server.add_pack(folder / "shortage")
    with server:
        yield server


def run(server, model, *patches, place="", limit=0):
    return server.run(sampling_workflow(model, [*patches, ("Shortage", {"place": place, "limit": limit})], steps=3))


def assert_finished(short, stock, most_pinned):
    assert "prepared for dynamic VRAM" in stock.log
    assert short.error_against(stock) < 0.015 and not short.compile["check_failed"], short.log
    half_fetched, pinned = map(int, re.findall(r"half fetched: (\d+), pinned: (\d+)", short.log)[-1])
    assert half_fetched == 0 and pinned <= most_pinned


@pytest.mark.parametrize("place", ["pager", "lora", "comparison"])
@pytest.mark.parametrize("model", ["fp8", "bf16"])
def test_an_allocation_that_the_card_refuses(server, model, place):
    stock, short = run(server, model), run(server, model, compile_node(), keep_node(), place=place)
    assert_finished(short, stock, most_pinned=0)
    if place == "comparison":
        assert list(short.compile["fallbacks"].values()) == [NO_ROOM], short.log
    else:
        assert "ran out of memory" in short.compile["stepped_aside"], short.log


@pytest.mark.parametrize("model", ["fp8", "bf16"])
def test_a_render_finishes_in_the_memory_that_stock_needs(server, model):
    limit = 1.02 * run(server, model).peak_bytes
    stock, short = run(server, model, limit=limit), run(server, model, compile_node(), limit=limit)
    assert_finished(short, stock, most_pinned=2)  # ComfyUI 0.30 never unpins a layer whose product fails.
