"""Graphs are shared by what they compute, and the node says truly why it compiles another."""

import functools
from dataclasses import replace

import comfy.quant_ops
import pytest
import torch
from torch import nn

from sagepatch.compile_patches import compiler
from support.host import SMALL, Fixture, compiled, ran_compiled, with_override

TOLERANCE = 1e-4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.k, self.out = nn.Linear(256, 256), nn.Linear(256, 256)
        self.k.forward_gen = torch.neg

    def forward(self, x, attend):
        return x + self.out(attend(self.k(x)))

    def forward_gen(self, x, strength):
        return x + self.out(self.k.forward_gen(self.forward_inner(x))) * strength

    def forward_inner(self, x):
        return self.k(x).tanh()


def wan_with_blocks(monkeypatch, count, call):
    """`call` takes one of our blocks, its index and its input."""
    monkeypatch.setitem(SMALL["wan"].config, "num_layers", count)
    wan = Fixture("wan")
    blocks = nn.ModuleList(Block() for _ in range(count)).requires_grad_(False)
    wan.model.model.diffusion_model.blocks = blocks
    for index, block in enumerate(blocks):
        replacement = functools.partial(lambda own, given, _: {"img": call(*own, given["img"])}, (block, index))
        wan.model.set_model_patch_replace(replacement, "dit", "double_block", index)
    return wan


def test_a_closure_that_stores_under_its_blocks_index(graphs, monkeypatch):
    """As Qwen-Image 2.1 hands each block."""
    store = {}

    def storing(index):
        return lambda k: store.setdefault(index, k.clone()) + k

    wan = wan_with_blocks(monkeypatch, 8, lambda block, index, x: block(x, storing(index)))
    sampled, stored = wan.sample(compiled(wan.model)), list(store)
    store.clear()
    assert ran_compiled(sampled) and sampled.error_against(wan.sample()) < TOLERANCE and stored == list(range(8))
    assert len(graphs) == 2  # Before the closure, and after it.


def test_blocks_that_are_entered_by_another_method(graphs, monkeypatch):
    """As those of Wan Animate 2 are."""
    wan = wan_with_blocks(monkeypatch, 3, lambda block, _, x: block.forward_gen(x, 2))
    sampled = wan.sample(compiled(wan.model))
    assert ran_compiled(sampled) and sampled.error_against(wan.sample()) < TOLERANCE
    assert sampled.compile["compiled_calls"] == 6 and len(graphs) == 1
    assert not any("forward_gen" in vars(block) for block in wan.model.model.diffusion_model.blocks)


def test_a_kind_that_keeps_recompiling_steps_aside_after_a_few_graphs(graphs, monkeypatch):
    class Named(nn.Module):
        def __init__(self, name):
            super().__init__()
            self.name = name

        def forward(self, k):
            return k * len(self.name)

    wan = wan_with_blocks(monkeypatch, 8, lambda block, index, x: block(x, Named("x" * (index + 1))))
    sampled = wan.sample(compiled(wan.model))
    assert sampled.error_against(wan.sample()) < TOLERANCE and "keeps changing" in sampled.log
    assert len(graphs) == compiler.MOST_COMPILES_IN_A_RUN
    assert set(sampled.compile["reasons"][1:]) == {"a patch or a value that it reads changed"}


def test_an_override_that_reads_the_sigma_needs_no_graph_for_another_step_count(wan, graphs):
    """As that of Model Sparse Attention does."""
    seen = []

    def override(attention, q, k, v, *args, **kwargs):
        options = kwargs["transformer_options"]
        seen.append(options["optimized_attention_override"])
        return attention(q, k, v * len(f"{float(options['sigmas'][0]):.3g}"), *args, **kwargs)

    model = with_override(wan.model, override)
    runs = [wan.sample(compiled(model), steps=steps) for steps in (2, 3)]
    assert all(map(ran_compiled, runs)) and runs[1].error_against(wan.sample(model, steps=3)) < TOLERANCE
    assert [run.compile["reasons"] for run in runs] == [["first use"], []] and set(seen) == {override}


def h3(monkeypatch, quantised):
    monkeypatch.setitem(SMALL, "h3", replace(SMALL["h3"], latent=(24, 2, 8, 8), quantised=quantised))
    return Fixture("h3")


def test_h3_needs_one_graph_for_all_its_steps(graphs, monkeypatch):
    fixture = h3(monkeypatch, None)
    sampled = fixture.sample(model := compiled(fixture.model), steps=3)
    assert ran_compiled(sampled) and sampled.compile["reasons"] == ["first use"]
    fixture.assert_matches_stock(sampled, TOLERANCE, steps=3)
    assert fixture.sample(model, text=(37, 64), steps=1).compile["reasons"] == ["new resolution or prompt length"]


@pytest.mark.parametrize("opaque", [False, True])
def test_an_activation_stays_fused_into_the_int8_quantiser(graphs, monkeypatch, opaque):
    fixture, kitchen, activations = h3(monkeypatch, "int8 ConvRot"), comfy.quant_ops.ck.int8_linear, []
    for block in fixture.model.model.diffusion_model.blocks if opaque else ():
        block.mlp.fc2.forward = functools.partial(block.mlp.fc2.forward)
    fixture.sample(model := compiled(fixture.model, fullgraph=True), steps=1)
    spy = lambda *args, **kwargs: activations.append(kwargs.get("input_act")) or kitchen(*args, **kwargs)  # noqa: E731
    monkeypatch.setattr(comfy.quant_ops.ck, "int8_linear", spy)
    sampled, fused = fixture.sample(model, steps=1), activations.count("swiglu")
    fixture.assert_matches_stock(sampled, 0.005, steps=1)
    assert ran_compiled(sampled) and activations.count("swiglu") == 3 * fused > 0


def test_but_not_for_an_input_of_another_dtype_which_stock_does_not_quantise(graphs, monkeypatch):
    fixture, kitchen, activations = h3(monkeypatch, "int8 ConvRot"), comfy.quant_ops.ck.int8_linear, []
    network = fixture.model.model.diffusion_model
    for block in (*network.blocks, *network.token_refiner.blocks):
        with torch.inference_mode():
            block.mlp.fc2.weight = nn.Parameter(block.mlp.fc2.weight.to(torch.bfloat16), requires_grad=False)
    spy = lambda *args, **kwargs: activations.append(kwargs.get("input_act")) or kitchen(*args, **kwargs)  # noqa: E731
    monkeypatch.setattr(comfy.quant_ops.ck, "int8_linear", spy)
    sampled = fixture.sample(compiled(fixture.model), steps=1)
    fixture.assert_matches_stock(sampled, 0.005, steps=1)
    assert ran_compiled(sampled) and activations and "swiglu" not in activations


def test_each_reason_for_compiling_again_is_true(small, graphs):
    z_image = small("z-image")
    sample = functools.partial(z_image.sample, compiled(z_image.model), steps=1)
    assert sample().compile["reasons"] == ["first use", "first use", "the model also runs it at another size"]
    assert set(sample(cfg=2.0).compile["reasons"]) == {"new batch size"}
