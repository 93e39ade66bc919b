"""After a run, Compile Model holds nothing that would take video memory from the next node or model."""

import gc
import weakref

import comfy.model_management
import pytest

from support.host import Fixture, compiled, patched, ran_compiled, with_override


def collect():
    comfy.model_management.unload_all_models()
    gc.collect()


def test_the_last_block_input_is_freed(graphs):
    wan, inputs = Fixture("wan"), []

    def watching(arguments, block):
        arguments["img"] = arguments["img"].contiguous()  # Or the block would get a copy.
        inputs.append(weakref.ref(arguments["img"]))
        return block["original_block"](arguments)

    watched = wan.model.clone()
    watched.set_model_patch_replace(watching, "dit", "double_block", len(wan.model.model.diffusion_model.blocks) - 1)
    assert ran_compiled(wan.sample(compiled(watched)))
    collect()
    assert inputs and inputs[-1]() is None


@pytest.mark.parametrize("overridden", [False, True], ids=["alone", "under another override"])
def test_a_dropped_model_is_freed(graphs, overridden):
    wan = Fixture("wan")
    weight = weakref.ref(wan.model.get_model_object("diffusion_model.blocks.1.self_attn.q.weight"))
    model = with_override(wan.model, lambda attention, *a, **k: attention(*a, **k)) if overridden else wan.model
    assert ran_compiled(wan.sample(compiled(model)))
    del wan, model
    collect()
    assert weight() is None


def test_a_later_nodes_override_is_freed(wan):
    model = patched(wan.model, "native")
    first = with_override(model, lambda attention, *a, **k: attention(*a, **k))
    override = weakref.ref(first.model_options["transformer_options"]["optimized_attention_override"])
    wan.sample(first)
    del first
    collect()
    assert override() is None
