"""Dynamic VRAM applies a LoRA as it fetches a weight, so two calls of a block may differ.

No check may take that for a fault, or add a LoRA twice. ComfyUI's own code patches and rounds the weights
here. Only the pages are a stand-in, since they need a GPU.
"""

import collections
import itertools
import logging

import comfy.memory_management
import comfy.ops
import comfy_aimdo.model_vbar
import pytest
import torch
from comfy.model_patcher import LowVramPatch
from comfy.weight_adapter.lora import LoRAAdapter

from sagepatch.nodes.host import scope
from sagepatch.nodes.host.others import Others
from sagepatch.runtime.parts import Part
from support.host import Fixture, compiled, patched, ran_compiled, with_override
from support.planted import failing_once

TOLERANCE = 1e-4


class Pager:
    """Gives the linear layers of some blocks a LoRA. `fits` gets how often a layer has been fetched."""

    def __init__(self, monkeypatch, blocks, strength=0.5, fits=lambda number: True, prefetches=False):
        self.fits, self.fetches, self._own_fetch = fits, collections.Counter(), comfy.ops.cast_bias_weight
        self.layers = [m for block in blocks for m in block.modules() if isinstance(m, torch.nn.Linear)]
        for layer in self.layers:
            patch = (strength, (torch.randn(layer.weight.shape) * layer.weight.float().std().item(),), 1.0, None, None)
            layer.weight_lowvram_function = LowVramPatch("weight", {"weight": [patch]})
            layer._v, layer.seed_key, layer.comfy_cast_weights = object(), "weight", True
        self.unload()
        monkeypatch.setattr(comfy.ops, "cast_bias_weight", self._fetch)
        monkeypatch.setattr(comfy.ops, "uncast_bias_weight", lambda *_: None)
        monkeypatch.setattr(comfy_aimdo.model_vbar, "vbar_unpin", lambda _: None)
        for block in blocks if prefetches else ():
            block.register_forward_pre_hook(self._prefetch)

    def unload(self):
        self.fetches.clear()
        for layer in self.layers:
            layer._v_signature = None

    def _prefetch(self, *_):
        for layer in self.layers:
            self._page_in(layer)

    def _page_in(self, layer):
        self.fetches[layer] += 1
        signature = object() if self.fits(self.fetches[layer]) else None
        geometry = comfy.memory_management.tensors_to_geometries(own := [layer.weight, layer.bias])
        pages = layer.weight.new_empty(comfy.memory_management.vram_aligned_size(geometry), dtype=torch.uint8)
        for place, tensor in zip(comfy.memory_management.interpret_gathered_like(geometry, pages), own, strict=True):
            if tensor is not None:
                place.copy_(tensor)
        layer._prefetch = {
            "signature": signature,
            "resident": bool(signature and layer._v_signature),
            "xfer_dest": pages,
            "cast_geometry": geometry,
            "needs_cast": False,
        }

    def _fetch(self, layer, x=None, *args, **kwargs):
        if not hasattr(layer, "weight_lowvram_function"):
            return self._own_fetch(layer, x, *args, **kwargs)
        if not (prefetched := hasattr(layer, "_prefetch")):
            self._page_in(layer)
        weights = comfy.ops.resolve_cast_module_with_vbar(layer, x.dtype, x.device, x.dtype, None, False)
        if not prefetched:
            del layer._prefetch
        return *weights, None


@pytest.fixture
def flux():
    """Two bits of mantissa, so that rounding moves a block far."""
    fixture = Fixture("flux", torch.float8_e5m2)
    fixture.model.set_model_compute_dtype(torch.float32)
    return fixture


@pytest.fixture(params=["alone", "under another override"])
def edited(request):
    return lambda model: model if request.param == "alone" else with_override(model, lambda run, *a, **k: run(*a, **k))


def first_block(flux):
    return flux.model.model.diffusion_model.double_blocks[:1]


def loaded(flux, pager):
    """Stock's latent once the weights are on the card. They are then unloaded."""
    first, expected = flux.sample(), flux.sample()
    assert first.error_against(expected) > 3 * TOLERANCE
    pager.unload()
    return expected


def test_a_new_graphs_check_fetches_no_weight(flux, edited, graphs, monkeypatch):
    pager = Pager(monkeypatch, first_block(flux))
    expected = flux.sample()
    pager.unload()
    sampled = flux.sample(compiled(patched(edited(flux.model), "native")))
    assert ran_compiled(sampled) and sampled.error_against(expected) < TOLERANCE
    assert set(pager.fetches.values()) == {2}


def test_the_verdict_does_not_blame_a_part_for_the_rounding(flux, graphs, monkeypatch):
    pager = Pager(monkeypatch, first_block(flux))
    expected = loaded(flux, pager)
    monkeypatch.setattr(scope, "others_inside", lambda *_: Others())  # The stand-in is such code.
    monkeypatch.setattr(Part, "tolerance", 3 * TOLERANCE)
    sampled = flux.sample(compiled(flux.model))
    assert ran_compiled(sampled) and sampled.compile["verdict"]["moved"] < TOLERANCE
    assert sampled.error_against(expected) < TOLERANCE


@pytest.mark.parametrize("strength", [0.03, 0.3])
def test_a_prefetched_block_gets_its_lora_once(edited, graphs, monkeypatch, strength):
    """As LTX-2's blocks are. Where a weight does not fit, the host adds the LoRA to its buffer at every call."""
    flux = Fixture("flux")
    without = flux.sample()
    Pager(monkeypatch, first_block(flux), strength, fits=lambda number: False, prefetches=True)
    sampled, expected = flux.sample(compiled(edited(flux.model))), flux.sample()
    assert ran_compiled(sampled) and sampled.error_against(expected) < TOLERANCE < without.error_against(expected) / 30


def run_out_after_adding_the_lora(layer):
    class RunningOut(LowVramPatch):
        __call__ = failing_once(LowVramPatch.__call__)

    layer.weight_lowvram_function.__class__ = RunningOut


@pytest.mark.parametrize(("fits", "prefetches"), itertools.product([True, False], repeat=2))
def test_a_shortage_inside_the_pager_leaves_no_half_fetched_weight(edited, graphs, monkeypatch, fits, prefetches):
    flux = Fixture("flux")
    pager = Pager(monkeypatch, first_block(flux), fits=lambda number: fits, prefetches=prefetches)
    expected = flux.sample()
    pager.unload()
    run_out_after_adding_the_lora(layer := first_block(flux)[0].img_attn.proj)
    short = flux.sample(compiled(edited(flux.model)))
    assert "ran out of memory" in short.log and short.error_against(expected) < TOLERANCE
    assert hasattr(layer, "_prefetch") == prefetches


def test_a_shortage_that_the_host_only_logs_does_not_drop_the_lora(edited, graphs, monkeypatch):
    flux = Fixture("flux")
    pager = Pager(monkeypatch, first_block(flux))
    for layer in pager.layers:
        up, down = torch.randn(layer.out_features, 4) * layer.weight.std().item(), torch.randn(4, layer.in_features)
        lora = LoRAAdapter(set(), (up, down, None, None, None, None))
        layer.weight_lowvram_function = LowVramPatch("weight", {"weight": [(0.5, lora, 1.0, None, None)]})
    expected = flux.sample()
    pager.unload()
    monkeypatch.setattr(torch, "mm", failing_once(torch.mm))
    short = flux.sample(compiled(edited(flux.model)))
    assert short.error_against(expected) < TOLERANCE and "ran out of memory" in short.log
    assert not logging.root.filters
