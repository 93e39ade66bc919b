"""Quantised weights through the host's own loader, each at two prompt lengths and with a LoRA."""

import importlib
import json
import os
import sys
import traceback
import types
from dataclasses import replace

import comfy.model_management
import comfy.sd
import pytest
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper

from sagepatch.runtime.current import with_current
from support.host import SMALL, Fixture, compiled, patched, ran_compiled, random_models
from support.tensors import DEVICE

METADATA = {"config": json.dumps({"transformer": {"text_dim": 64}})}


def checkpoint(fixture):
    return random_models.random_weights(fixture.architecture, torch.float32, torch.device("cpu"))


def block_matrices(weights):
    return [name for name, x in weights.items() if name.startswith("blocks.") and x.ndim == 2]


def plain_fp8(fixture, dtype):
    return comfy.sd.load_diffusion_model_state_dict(checkpoint(fixture), {"dtype": dtype}, METADATA)


def quantised(fixture, layout, dtype, largest):
    weights = checkpoint(fixture)
    for name in block_matrices(weights):
        scale, layer = weights[name].abs().max() / largest, name.removesuffix("weight")
        scaled = weights[name] / scale
        weights[name], weights[layer + "weight_scale"] = (
            (scaled if dtype.is_floating_point else scaled.round()).to(dtype),
            scale,
        )
        weights[layer + "comfy_quant"] = torch.tensor(list(json.dumps({"format": layout}).encode()), dtype=torch.uint8)
    return comfy.sd.load_diffusion_model_state_dict(weights, metadata=METADATA)


def gguf_q8(fixture):
    """ComfyUI-GGUF is not on PyPI, so this runs where COMFYUI_GGUF_DIR names a copy."""
    if not os.environ.get("COMFYUI_GGUF_DIR"):
        pytest.skip("COMFYUI_GGUF_DIR is not set")
    gguf = importlib.import_module("gguf")
    sys.modules["gguf_pack"] = package = types.ModuleType("gguf_pack")
    package.__path__ = [os.environ["COMFYUI_GGUF_DIR"]]
    ops, nodes = (importlib.import_module(f"gguf_pack.{name}") for name in ("ops", "nodes"))
    weights, kinds = checkpoint(fixture), gguf.GGMLQuantizationType
    matrices = block_matrices(weights)
    for name, x in weights.items():
        data = torch.from_numpy(gguf.quantize(x.numpy(), kinds.Q8_0)) if name in matrices else x
        kind = kinds.Q8_0 if name in matrices else kinds.F32
        weights[name] = ops.GGMLTensor(data, tensor_type=kind, tensor_shape=x.shape)
    model = comfy.sd.load_diffusion_model_state_dict(weights, {"custom_operations": ops.GGMLOps()}, METADATA)
    return nodes.GGUFModelPatcher.clone(model)


FORMATS = {
    "e4m3fn": lambda fixture: plain_fp8(fixture, torch.float8_e4m3fn),
    "e5m2": lambda fixture: plain_fp8(fixture, torch.float8_e5m2),
    "scaled fp8": lambda fixture: quantised(fixture, "float8_e4m3fn", torch.float8_e4m3fn, 448),
    "kitchen int8": lambda fixture: quantised(fixture, "int8_tensorwise", torch.int8, 127),
    "gguf": gguf_q8,
}


@pytest.mark.parametrize("weight_format", FORMATS)
def test_known_formats_are_inputs_of_the_graph_and_others_are_opaque(graphs, weight_format):
    wan = Fixture("wan")
    with torch.inference_mode():
        model = FORMATS[weight_format](wan)
    weight = model.model.diffusion_model.blocks[0].ffn[0].weight
    assert type(weight) is not torch.nn.Parameter or weight.element_size() == 1
    for eager, tokens in [(model, 20), (model, 33), (random_models.with_random_lora(model, 4), 41)]:
        sampled = wan.sample(compiled(eager, fullgraph=True), text=(tokens, 64))
        assert ran_compiled(sampled) and sampled.error_against(wan.sample(eager, text=(tokens, 64))) < 1e-4
    assert len(graphs) == 2 and {"opaque_layer" in graph.code for graph in graphs} == {weight_format == "gguf"}


@pytest.mark.parametrize("weight_format", ["scaled fp8", "kitchen int8"])
def test_another_load_of_a_quantised_checkpoint_needs_no_graph(graphs, weight_format):
    """Wan 2.2's second model is one too."""
    wan = Fixture("wan")
    for _ in range(2):
        with torch.inference_mode():
            model = FORMATS[weight_format](wan)
        own = type(layer := model.model.diffusion_model.blocks[0].ffn[0])
        sampled = wan.sample(compiled(model), steps=1)
        assert ran_compiled(sampled) and sampled.error_against(wan.sample(model, steps=1)) < 1e-4
        assert type(layer) is own
    assert len(graphs) == 1


def test_a_patch_to_the_class_of_a_second_load_holds_even_in_mid_run(graphs, monkeypatch):
    def sample(model):
        with monkeypatch.context() as patch:
            return wan.sample(model, callback=lambda *_: patch.setattr(cls, "forward", lambda *a: own(*a) * 0.9))

    wan = Fixture("wan")
    with torch.inference_mode():
        first, second = (FORMATS["kitchen int8"](wan) for _ in range(2))
    plain = wan.sample(compiled(first))
    own = (cls := type(second.model.diffusion_model.blocks[0].ffn[0])).forward
    sampled, expected = sample(compiled(second)), sample(second)
    assert ran_compiled(sampled) and sampled.error_against(expected) < 1e-4 < plain.error_against(expected) / 30


def test_a_layer_of_an_unknown_format_is_opaque_beside_the_others(graphs):
    wan = Fixture("wan")
    with torch.inference_mode():
        model = FORMATS["kitchen int8"](wan)
        for block in model.model.diffusion_model.blocks:
            block.ffn[0].pre_quant_scale = torch.full((256,), 2.0)
    sampled = wan.sample(compiled(model, fullgraph=True), steps=1)
    assert ran_compiled(sampled) and sampled.error_against(wan.sample(model, steps=1)) < 1e-4
    targets = [str(node.target) for node in graphs[0].graph.nodes]
    assert [sum(name in target for target in targets) for name in ("opaque_layer", "int8_linear")] == [1, 9]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="torch 2.7 has no fp8 product for a CPU")
@pytest.mark.parametrize("input_scale", [None, 0.02])
def test_scaled_fp8_on_a_card_that_multiplies_in_fp8(graphs, monkeypatch, input_scale):
    monkeypatch.setattr(comfy.model_management, "supports_fp8_compute", lambda *_: True)
    monkeypatch.setattr(comfy.model_management, "unet_manual_cast", lambda *_: torch.bfloat16)
    monkeypatch.setattr("comfy_kitchen.scaled_mm_v2._HAS_SCALED_MM_V2", False)  # torch 2.11 has none for a CPU.
    config = {**SMALL["wan"].config, "num_layers": 1}
    monkeypatch.setitem(SMALL, "scaled", replace(SMALL["wan"], config=config, quantised="scaled fp8"))
    wan = Fixture("scaled", torch.bfloat16)
    unscaled = wan.sample(steps=1)
    for layer in wan.model.model.diffusion_model.blocks.modules() if input_scale else ():
        layer.input_scale = torch.tensor(input_scale)
    sampled, stock = wan.sample(compiled(wan.model), steps=1), wan.sample(steps=1)
    assert ran_compiled(sampled) and graphs[0].code.count("torch._scaled_mm(") == 10
    assert sampled.error_against(stock) < 1e-3 and (not input_scale or unscaled.error_against(stock) > 3e-3)


@torch.inference_mode()
def test_an_opaque_layer_is_called_directly_and_never_hands_back_its_input():
    def identity(x):
        assert not any(frame.filename.endswith("custom_ops.py") for frame in traceback.extract_stack())
        return x

    x = torch.randn(2, 4, device=DEVICE)
    with with_current(hidden_layers=[types.SimpleNamespace(forward=identity)]):
        out = torch.ops.sagepatch.opaque_layer(x, 0, 4)
    assert torch.equal(out, x) and out.data_ptr() != x.data_ptr()


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("parts", [["diffusion_model"], [f"diffusion_model.blocks.{number}" for number in range(3)]])
def test_with_another_compile_node_in_the_chain(graphs, parts, ours_first):
    def theirs(model):
        set_torch_compile_wrapper(model := model.clone(), "eager", keys=parts)
        return model

    wan = Fixture("wan", torch.float8_e4m3fn)
    sampled = wan.sample(theirs(compiled(wan.model)) if ours_first else compiled(theirs(wan.model)))
    assert sampled.error_against(wan.sample()) < 1e-4
    assert ran_compiled(sampled) != ("another compile node" in sampled.log)


def test_another_compile_node_keeps_its_blocks_and_we_compile_the_rest(wan, graphs):
    set_torch_compile_wrapper(model := compiled(wan.model), "eager", keys=["diffusion_model.blocks.0"], dynamic=False)
    for tokens in (10, 11):
        sampled = wan.sample(model, text=(tokens, 64))
        assert sampled.error_against(wan.sample(text=(tokens, 64))) < 1e-4 and sampled.compile["compiled_calls"] == 4


def test_the_attention_patch_inside_another_nodes_graph_costs_it_no_recompile(wan, graphs):
    set_torch_compile_wrapper(model := patched(wan.model, "native"), lambda graph, _: graphs.append(graph) or graph)
    runs = [wan.sample(model, steps=3) for _ in range(2)]
    assert [run.attention["calls"] for run in runs] == [{"native": 18}] * 2 and len(graphs) == 1
    assert "another compile node" in runs[0].attention["verdict"]["not_compared"]
