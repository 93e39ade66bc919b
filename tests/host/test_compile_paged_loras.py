"""A block's weights are fetched before its graph by ComfyUI's pager, which adds each LoRA as it fetches.

So two calls of a block may differ. No check may take that for a fault, or add a LoRA twice.
"""

import itertools
import logging
import sys
from dataclasses import replace
from pathlib import Path

import comfy.model_management
import comfy.ops
import pytest
import torch
from comfy.model_patcher import LowVramPatch

from sagepatch.nodes.host import block_weights, scope
from sagepatch.nodes.host.others import Others
from sagepatch.runtime.parts import Part
from support.host import SMALL, Fixture, compiled, ran_compiled, with_override
from support.pager import Pager
from support.planted import failing_once

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/server has the real pager on a GPU")

TOLERANCE = 1e-4
FETCHING = ("compile_patches/stand_ins", "nodes/host/block_weights", "nodes/host/dynamic_vram", "nodes/host/weight_")
FORMATS = {
    "plain": (torch.float32, None),
    "fp8": (torch.float8_e4m3fn, None),
    "scaled fp8": (torch.float32, "scaled fp8"),
    "int8": (torch.float32, "int8 ConvRot"),
}


@pytest.fixture
def load(monkeypatch):
    def small_wan(weight_format="plain"):
        dtype, quantised = FORMATS[weight_format]
        config = {**SMALL["wan"].config, "num_layers": 2}
        monkeypatch.setitem(SMALL, "paged", replace(SMALL["wan"], config=config, quantised=quantised))
        fixture = Fixture("paged", dtype)
        if dtype != torch.float32:
            fixture.model.set_model_compute_dtype(torch.float32)
        return fixture

    return small_wan


def both(fixture, pager, model=None):
    """Our run and stock's, each from an empty card."""
    model = model or fixture.model
    pager.evict()
    ours = fixture.sample(compiled(model))
    assert pager.is_at_rest()
    pager.evict()
    return ours, fixture.sample(model)


@pytest.mark.parametrize("weight_format", FORMATS)
def test_a_lora_added_reweighted_and_removed_where_some_weights_fit(load, graphs, monkeypatch, weight_format):
    wan = load(weight_format)
    pager, earlier = Pager(monkeypatch, wan, fits=lambda number: number % 3 == 0), None
    for strength in (0, 1, -1, 0):
        pager.set_lora(strength)
        ours, stock = both(wan, pager)
        assert ran_compiled(ours) and ours.error_against(stock) < TOLERANCE, ours.log
        assert earlier is None or stock.error_against(earlier) > 30 * TOLERANCE
        earlier = stock
    assert len(graphs) == 1 + ("fp8" in weight_format) and not any("opaque_layer" in graph.code for graph in graphs)


def test_a_block_that_fetches_its_norms_weights_itself_has_no_graph_break(graphs, monkeypatch):
    z_image = Fixture("z-image")
    pager = Pager(monkeypatch, z_image, fits=lambda number: number % 2)
    ours = z_image.sample(compiled(z_image.model, fullgraph=True))
    assert ran_compiled(ours) and ours.error_against(z_image.sample()) < TOLERANCE and pager.is_at_rest()


def test_a_layer_that_is_fetched_in_mid_block_overwrites_no_weight_of_the_block(load, graphs, monkeypatch):
    wan = load()
    pager = Pager(monkeypatch, wan, fits=lambda number: False)
    pager.set_lora(1)
    for block, name in itertools.product(pager.blocks, "qk"):  # As a bypass LoRA does, or a node that works in chunks.
        layer = getattr(block.self_attn, name)
        layer.forward = lambda x, own=layer.forward: own(x) * 2 - own(x)
    ours, stock = both(wan, pager)
    assert ran_compiled(ours) and ours.error_against(stock) < TOLERANCE
    assert sum("opaque_layer" in str(node.target) for node in graphs[0].graph.nodes) == 2


@pytest.mark.parametrize("place", ["self_attn.o", "self_attn", ""])
@pytest.mark.parametrize("hide", [torch.compiler.disable, lambda function: function], ids=["untraced", "traced"])
def test_a_hook_that_changes_a_weight_while_its_block_runs(load, graphs, monkeypatch, place, hide):
    wan = load()
    pager, plain = Pager(monkeypatch, wan), wan.sample()
    block, tripled = pager.blocks[0], [lambda weight: weight * 3]
    change = hide(lambda functions: setattr(block.self_attn.o, "weight_function", functions))
    own = (module := block.get_submodule(place)).forward
    if place == "self_attn.o":
        module.register_forward_pre_hook(lambda *_: change(tripled))
        module.register_forward_hook(lambda *_: change([]))
    else:
        module.forward = lambda *args, **kwargs: (change(tripled), own(*args, **kwargs), change([]))[1]
    ours, stock = both(wan, pager)
    assert ran_compiled(ours) and ours.error_against(stock) < TOLERANCE < plain.error_against(stock) / 30


def test_a_lora_on_fp32_weights_in_a_16_bit_model_leaves_the_pages_as_stock_does(load, graphs, monkeypatch):
    wan = load()
    wan.model.set_model_compute_dtype(torch.bfloat16)
    pager, pages = Pager(monkeypatch, wan), []
    pager.set_lora(1)
    for model in (compiled(wan.model), wan.model):
        pager.evict()
        wan.sample(model, steps=1, latent=(16, 1, 4, 4))
        pages.append(pager.blocks[0].ffn[0]._v_weight.clone())
    assert graphs and torch.equal(*pages)


def test_a_block_that_is_large_for_the_card_is_fetched_layer_by_layer(load, graphs, monkeypatch):
    wan = load()
    pager = Pager(monkeypatch, wan, fits=lambda number: False)
    monkeypatch.setattr(block_weights, "LARGEST_SHARE_OF_THE_CARD", 1e-9)
    ours, stock = both(wan, pager)
    assert ran_compiled(ours) and ours.error_against(stock) < TOLERANCE and "opaque_layer" in graphs[0].code


@pytest.mark.parametrize("weight_format", ["plain", "int8"])
def test_fetching_takes_fewer_python_calls_than_under_stock(load, graphs, monkeypatch, weight_format):
    def calls_in_the_third_step(model):
        files = []
        count = lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)  # noqa: E731
        try:
            wan.sample(model, steps=3, callback=lambda step, *_: sys.setprofile(count if step == 1 else None))
        finally:
            sys.setprofile(None)
        return sum(file.startswith(folders) for file in files)

    wan, pack = load(weight_format), Path(block_weights.__file__).parents[2]
    folders = (comfy.ops.__file__, comfy.model_management.__file__, *(str(pack / name) for name in FETCHING))
    Pager(monkeypatch, wan)
    assert 0 < calls_in_the_third_step(compiled(wan.model)) < calls_in_the_third_step(wan.model) * 0.75


def test_a_new_graphs_check_fetches_no_weight(load, graphs, monkeypatch):
    wan = load("fp8")
    pager = Pager(monkeypatch, wan)
    assert ran_compiled(wan.sample(compiled(wan.model)))
    assert {layer._v[0].faults for layer in pager.layers} == {2}


def test_the_verdict_does_not_blame_a_part_for_the_rounding(load, graphs, monkeypatch):
    wan = load("fp8")
    pager = Pager(monkeypatch, wan)
    pager.set_lora(1)
    first, expected = wan.sample(), wan.sample()
    assert first.error_against(expected) > 3 * TOLERANCE
    pager.evict()
    monkeypatch.setattr(scope, "others_inside", lambda *_: Others())  # The stand-in is such code.
    monkeypatch.setattr(Part, "tolerance", 3 * TOLERANCE)
    sampled = wan.sample(compiled(wan.model))
    assert ran_compiled(sampled) and sampled.compile["verdict"]["moved"] < TOLERANCE
    assert sampled.error_against(expected) < TOLERANCE


@pytest.mark.parametrize("tracing_fails", [False, True])
def test_a_prefetched_block_gets_its_lora_once(load, graphs, monkeypatch, tracing_fails):
    """Where a weight does not fit, the host adds the LoRA to its buffer whenever it is asked for the weight."""
    wan = load()
    pager = Pager(monkeypatch, wan, fits=lambda number: False)
    without = wan.sample()
    pager.set_lora(0.3)
    pager.prefetch_each_block()
    model = with_override(wan.model, torch.compiler.disable(lambda run, *a, **k: run(*a, **k)))
    ours, stock = wan.sample(compiled(model, fullgraph=tracing_fails)), wan.sample()
    assert ran_compiled(ours) != tracing_fails and not ours.compile["repeated_model_calls"] and pager.is_at_rest()
    assert ours.error_against(stock) < TOLERANCE < without.error_against(stock) / 30


def after_adding_the_lora(layer, call):
    layer.weight_lowvram_function.__class__ = type("Failing", (LowVramPatch,), {"__call__": call})


@pytest.mark.parametrize(("fits", "prefetches"), itertools.product([True, False], repeat=2))
def test_a_shortage_inside_the_pager_leaves_no_half_fetched_weight(load, graphs, monkeypatch, fits, prefetches):
    wan = load()
    pager = Pager(monkeypatch, wan, fits=lambda number: fits)
    pager.set_lora(1)
    if prefetches:
        pager.prefetch_each_block()
    after_adding_the_lora(pager.blocks[0].self_attn.o, failing_once(LowVramPatch.__call__))
    short, stock = both(wan, pager)
    assert "ran out of memory" in short.log and short.error_against(stock) < TOLERANCE


def test_nor_does_cancel(load, graphs, monkeypatch):
    def cancelled(*_):
        raise comfy.model_management.InterruptProcessingException

    wan = load("int8")
    pager = Pager(monkeypatch, wan)
    pager.set_lora(1)
    expected, layer = wan.sample(), pager.blocks[0].self_attn.o
    pager.evict()
    after_adding_the_lora(layer, cancelled)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        wan.sample(compiled(wan.model))
    layer.weight_lowvram_function.__class__ = LowVramPatch
    assert pager.is_at_rest() and wan.sample().error_against(expected) < TOLERANCE


def test_a_shortage_that_the_host_only_logs_does_not_drop_the_lora(load, graphs, monkeypatch):
    wan = load()
    pager = Pager(monkeypatch, wan)
    pager.set_lora(1)
    monkeypatch.setattr(torch, "mm", failing_once(torch.mm))
    short, stock = both(wan, pager)
    assert short.error_against(stock) < TOLERANCE and "ran out of memory" in short.log
    assert not logging.root.filters
