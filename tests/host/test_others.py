"""Whose code is inside the model. Where there is none, the verdict runs stock; ComfyUI's own models have none."""

import functools
import re
import types

import comfy.ldm.wan.model
import pytest
import torch
from comfy.ldm.modules.attention import wrap_attn

from support.host import SMALL, Fixture, compiled, patched, random_models, with_override


def verdict_of(fixture, model, **options):
    return fixture.sample(patched(model, "native"), steps=1, **options).attention["verdict"]


@pytest.mark.parametrize("name", sorted(SMALL.keys() - {"causal-wan", "wan-i2v"}))
def test_no_model_of_comfyuis_is_taken_for_other_code(small, name):
    fixture = small(name)
    conditions = {"attention_mask": torch.ones(1, 20).long(), "frame_rate": 25} if name == "ltx" else {}
    assert verdict_of(fixture, fixture.model, conditions=conditions)["moved"] < 1e-4


def test_nor_is_a_lora_a_shifted_rope_or_a_packs_own_class_of_layer():
    class PacksLinear(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x)

    wan = Fixture("wan")
    wan.model.model.diffusion_model.blocks[0].ffn[0].__class__ = PacksLinear
    (model := random_models.with_random_lora(wan.model, 4)).set_model_rope_options(1, 2, 1, 2, 1, 2)
    assert "moved" in verdict_of(wan, model)


def test_nor_is_a_library_that_comfyui_imports_from_outside_site_packages(small, monkeypatch):
    """As SageAttention is, when it has been built in place."""
    library = {"__name__": "sageattention.core", "__file__": "/home/artist/SageAttention/sageattention/core.py"}
    sageattn = types.FunctionType(passing.__code__, library)
    monkeypatch.setattr(comfy.ldm.modules.attention, "sageattn", sageattn, raising=False)
    assert "moved" in verdict_of(small("sd15"), small("sd15").model)


def test_nor_is_what_the_compiler_has_left_in_comfyuis_files(graphs):
    z_image = Fixture("z-image", torch.float8_e4m3fn)
    z_image.model.set_model_compute_dtype(torch.float32)
    breaking = with_override(z_image.model, lambda attention, *args, **kwargs: attention(*args, **kwargs))
    z_image.sample(compiled(breaking), steps=1)
    assert any(name.startswith("__compiled_fn") for name in vars(comfy.ldm.lumina.model))
    assert "moved" in verdict_of(z_image, z_image.model)


def passing(own):
    return functools.wraps(own)(lambda *args, **kwargs: own(*args, **kwargs))


EDITS = {
    "a method": lambda network, model, patch: setattr(network, "forward_orig", passing(network.forward_orig)),
    "a partial": lambda network, model, patch: setattr(
        network, "unpatchify", functools.partial(passing(network.unpatchify))
    ),
    "a class": lambda network, model, patch: patch.setattr(type(network), "_forward", passing(type(network)._forward)),
    "a new class": lambda network, model, patch: setattr(
        network, "__class__", type("Theirs", (type(network),), {"_forward": passing(type(network)._forward)})
    ),
    "an attention function": lambda network, model, patch: patch.setattr(
        comfy.ldm.wan.model, "optimized_attention", wrap_attn(passing(comfy.ldm.wan.model.optimized_attention))
    ),
    "a pre-hook": lambda network, model, patch: network.head.register_forward_pre_hook(lambda *_: None),
    "a store": lambda network, model, patch: model.model_options["transformer_options"].update(their_cache={}),
    "an object": lambda network, model, patch: model.model_options["transformer_options"].update(theirs=object()),
    "a patch": lambda network, model, patch: model.set_model_patch(lambda given: given, "double_block"),
}  # fmt: skip


@pytest.mark.parametrize("edit", EDITS)
def test_other_code_is_found(monkeypatch, edit):
    wan = Fixture("wan")
    EDITS[edit](wan.model.model.diffusion_model, wan.model, monkeypatch)
    assert re.search("is inside the model|took every attention call", verdict_of(wan, wan.model)["not_compared"])


def test_a_model_that_ignores_a_step_caches_wrapper_is_supervised_all_the_same(small):
    pixart = small("pixart")
    cached = pixart.model.clone()
    cached.add_wrapper("diffusion_model", lambda executor, *args, **kwargs: executor(*args, **kwargs))
    assert "wrapper is inside the model" in verdict_of(pixart, cached)["not_compared"]
