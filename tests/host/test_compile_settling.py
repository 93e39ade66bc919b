"""Dynamic VRAM applies a LoRA exactly at a layer's first call, and rounded to fp8 from then on.

A new graph's check must neither take that for a fault nor miss a real one. The pager needs a GPU, and is a stand-in.
"""

import collections
import itertools
import math

import comfy.ops
import pytest
import torch

from support.host import Fixture, compiled, patched, ran_compiled, with_override

TOLERANCE = 1e-4


@pytest.fixture
def flux():
    return Fixture("flux", torch.float8_e4m3fn)


@pytest.fixture(params=["alone", "under another override"])
def model(request, flux):
    return flux.model if request.param == "alone" else with_override(flux.model, lambda run, *a, **k: run(*a, **k))


@pytest.fixture
def expected(flux, model):
    return flux.sample(model)


@pytest.fixture
def uses(flux, expected, monkeypatch):
    """Of each layer with a LoRA. Clearing them loads the LoRA anew."""
    counts, fetch = collections.Counter(), comfy.ops.cast_bias_weight
    for layer in flux.model.model.diffusion_model.double_blocks[0].modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight_lowvram_function = object()

    def settling(layer, *args, **kwargs):
        weight, *rest = fetch(layer, *args, **kwargs)
        if hasattr(layer, "weight_lowvram_function"):
            counts[layer] += 1
        return weight * (1.2 if counts[layer] == 1 else 1), *rest

    monkeypatch.setattr(comfy.ops, "cast_bias_weight", settling)
    return counts


def test_settling_is_no_fault_and_costs_calls_only_with_a_new_graph(flux, model, expected, uses, graphs):
    both = compiled(patched(model, "native"))
    sampled = flux.sample(both)
    assert uses and ran_compiled(sampled) and sampled.error_against(expected) < TOLERANCE
    assert sampled.attention["calls"] == {"native": 8}
    uses.clear()
    assert ran_compiled(flux.sample(both, steps=3)) and set(uses.values()) == {3}


def test_a_new_graph_for_known_shapes(flux, model, expected, uses, graphs):
    flux.sample(compiled(model))
    uses.clear()
    with flux.model.model.diffusion_model.double_blocks[0].img_norm1.register_forward_hook(lambda _, __, out: out + 0):
        sampled = flux.sample(compiled(patched(model, "native")))
    assert sampled.compile["graphs"] and ran_compiled(sampled) and sampled.error_against(expected) < TOLERANCE


@pytest.mark.parametrize("wrong_calls", [1, math.inf], ids=["at its first call", "always"])
def test_a_miscompiled_graph_is_still_caught(flux, model, expected, uses, graphs, wrong_calls):
    def backend(graph):
        calls = itertools.count()

        def run(*inputs):
            factor = 1.1 if next(calls) < wrong_calls else 1
            return [x.mul_(factor) for x in graph(*inputs)]

        return run

    graphs.backend = backend
    sampled = flux.sample(compiled(model))
    assert "DoubleStreamBlock" in sampled.compile["fallbacks"] and sampled.error_against(expected) < TOLERANCE
