"""Packs that replace a method while a run, or even a model call, is under way."""

import comfy.ldm.wan.model
import pytest
import torch

from sagepatch.compile_patches import compiler
from support.host import Fixture, compiled, patched, ran_compiled

TOLERANCE = 1e-4
pytestmark = pytest.mark.usefixtures("only_native")


def with_hidden_layers():
    wan = Fixture("wan", torch.float8_e4m3fn)
    wan.model.set_model_compute_dtype(torch.float32)
    return wan


def around_later_calls(model, change):
    """`change` gets a monkeypatch that lasts for one model call."""

    def wrapper(apply_model, given):
        with pytest.MonkeyPatch.context() as patch:
            if given["timestep"][0] < 0.99:
                change(patch)
            return apply_model(given["input"], given["timestep"], **given["c"])

    (model := model.clone()).set_model_unet_function_wrapper(wrapper)
    return model


@pytest.mark.parametrize("owner", ["the layer", "its class"])
def test_a_hidden_layer_whose_forward_changes_after_the_first_step(graphs, owner):
    wan = with_hidden_layers()
    layers = [block.ffn[2] for block in wan.model.model.diffusion_model.blocks]
    own = type(layers[0]).forward

    def doubling(layer, x):
        return own(layer, x) * (2 if layer in layers else 1)

    def change(patch):
        if owner == "its class":
            return patch.setattr(type(layers[0]), "forward", doubling)
        for layer in layers:
            patch.setitem(vars(layer), "forward", doubling.__get__(layer))

    model = around_later_calls(wan.model, change)
    sampled, expected = wan.sample(compiled(model), steps=4), wan.sample(model, steps=4)
    assert ran_compiled(sampled) and len(graphs) <= 2
    assert sampled.error_against(expected) < TOLERANCE < expected.error_against(wan.sample(steps=4)) / 30


@pytest.mark.parametrize("place", ["", "blocks.1", "blocks.1.ffn.2"])
def test_a_forward_that_a_pack_installs_during_a_model_call_stays(graphs, place):
    def sample(nodes):
        wan = with_hidden_layers()
        network = wan.model.model.diffusion_model
        module = network.get_submodule(place)

        @torch.compiler.disable
        def install(*_):
            hook.remove()
            module.forward = lambda *args, own=module.forward, **kwargs: own(*args, **kwargs) * 0.5

        # The hook for a hidden layer runs while that layer is hidden, and after its call.
        hook = (network.blocks[1].ffn if "ffn" in place else network.head).register_forward_hook(install)
        return wan.sample(nodes(wan.model), steps=3), wan.sample(steps=3)

    ours, stock = sample(lambda model: compiled(patched(model, "native"))), sample(lambda model: model)
    assert ran_compiled(ours[0]) and stock[0].error_against(with_hidden_layers().sample(steps=3)) > 30 * TOLERANCE
    assert ours[0].error_against(stock[0]) < TOLERANCE and torch.equal(ours[1].latent, stock[1].latent)


def test_a_class_that_gets_a_new_method_at_every_step_is_soon_left_uncompiled(wan, graphs, monkeypatch):
    monkeypatch.setattr(compiler, "MOST_VERSIONS", 2)
    attention = comfy.ldm.wan.model.WanSelfAttention
    own = attention.forward
    model = around_later_calls(
        wan.model, lambda patch: patch.setattr(attention, "forward", lambda *a, **k: own(*a, **k) / 2)
    )
    runs, expected = [wan.sample(compiled(model), steps=6) for _ in range(2)], wan.sample(model, steps=6)
    assert [run.compile["graphs"] for run in runs] == [3, 0] and "again and again" in runs[0].log
    assert all(run.error_against(expected) < TOLERANCE for run in runs) and len(compiler.graphs._kinds) == 1
    assert ran_compiled(wan.sample(compiled(wan.model)))
