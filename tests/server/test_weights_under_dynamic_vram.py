"""Compiled blocks follow every change to their weights, in each format, with ComfyUI's real pager."""

import pytest
import torch

from sagepatch.cli.harness.server import Server
from sagepatch.cli.harness.workflows import compile_node, keep_node, paged_weights_node, sampling_workflow

pytestmark = pytest.mark.gpu

FORMATS = ("16-bit", "fp8", "scaled fp8", "int8 ConvRot")
H3 = "H3"  # In int8. ComfyUI prefetches its blocks and fuses an activation into a product, and it cannot be replayed.
BLOCKS, STEPS = 3, 5
KERNELS = ("EFFICIENT_ATTENTION", "MATH")  # Exact, and not stock's first choice.
# The nodes under test. All ways must give the same bits.
WAYS = {"compiled": [compile_node(), keep_node()], "replayed": [compile_node(), keep_node(replayed=True)]}

NODES = f"""
import logging
from dataclasses import replace
import comfy.model_management
import comfy.ops
import torch
from comfy.patcher_extension import WrappersMP
from sagepatch.cli.instruments.architectures import ARCHITECTURES, flux
from sagepatch.cli.instruments.random_models import load, with_random_lora
from sagepatch.compile_patches import stand_ins

base = flux(1536, 0, {BLOCKS}, 512, (128, 256))
h3 = ARCHITECTURES["h3-int8-lora"]
narrow = dict(num_layers={BLOCKS}, token_refiner_num_layers=0, hidden_size=1536, num_attention_heads=12)
narrow |= dict(ffn_hidden_size=4096, text_dim=256)
ARCHITECTURES.update({{
    "16-bit": replace(base, weight_dtype=torch.bfloat16),
    "fp8": replace(base, weight_dtype=torch.float8_e4m3fn),
    "scaled fp8": replace(base, quantised="scaled fp8"),
    "int8 ConvRot": replace(base, quantised="int8 ConvRot"),
    "H3": replace(h3, config={{**h3.config, **narrow}}, latent=(24, 4, 32, 32), text=(128, 256), lora_rank=0),
}})
for name in (*{FORMATS}, "H3"):
    *others, height, width = ARCHITECTURES[name].latent
    ARCHITECTURES[f"larger {{name}}"] = replace(ARCHITECTURES[name], latent=(*others, height + 16, width - 8))

enter = stand_ins.StandIns.__enter__

def noting_opaque_layers(self):
    enter(self)
    if any(slot.formula is None for slot in self.slots):
        logging.info("a layer is opaque")

stand_ins.StandIns.__enter__ = noting_opaque_layers

class Node:
    RETURN_TYPES, FUNCTION = ("MODEL",), "apply"
    INPUT_TYPES = classmethod(lambda cls: {{"required": {{"model": ("MODEL",), **cls.INPUTS}}}})
    INPUTS = {{}}

class Lora(Node):
    INPUTS = {{"strength": ("FLOAT",)}}

    def apply(self, model, strength):
        return (with_random_lora(model, 16, strength=strength),)

class OtherExactAttention(Node):
    INPUTS = {{"kernel": ("STRING",)}}

    def apply(self, model, kernel):
        def exact(attention, q, k, v, *_, **__):
            with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, kernel)):
                return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = exact
        return (model,)

class Evicted(Node):
    # The card has room for both models, so the pager is told that it has none, and the other's weights take the pages.
    INPUTS = {{"token": ("STRING",)}}

    def apply(self, model, token):
        for pages in model.model.dynamic_vbars.values():
            pages.free_memory(2**40)
            assert not pages.loaded_size()
        other = load(ARCHITECTURES["16-bit"])
        comfy.model_management.load_models_gpu([other])
        for layer in other.model.modules():
            if hasattr(layer, "_v"):
                weights = comfy.ops.cast_bias_weight(layer, device=other.load_device, offloadable=True)
                comfy.ops.uncast_bias_weight(layer, *weights)
        return (model,)

class Delayed(Node):
    # Holds up the copies in one model call and the products in the next, so that a missing wait shows.
    def apply(self, model):
        buffer_of, calls = comfy.model_management.get_aimdo_cast_buffer, []

        def after_a_delay(stream, device):
            with torch.cuda.stream(stream if len(calls) % 2 else None):
                torch.cuda._sleep(2_000_000)
            return buffer_of(stream, device)

        def call(executor, *args, **kwargs):
            calls.append(None)
            comfy.model_management.get_aimdo_cast_buffer = after_a_delay
            try:
                return executor(*args, **kwargs)
            finally:
                comfy.model_management.get_aimdo_cast_buffer = buffer_of

        model = model.clone()
        model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "delayed", call)
        return (model,)

NODE_CLASS_MAPPINGS = {{cls.__name__: cls for cls in Node.__subclasses__()}}
"""


def lora(strength):
    return "Lora", {"strength": strength}


def scenes(token):
    """In order: what each one's inputs are called before the model's name, and the nodes before ours."""
    evicted, paged = ("Evicted", {"token": token}), [paged_weights_node(1 / 16), ("Delayed", {})]
    return {
        "plain": ("", []),
        "a LoRA": ("", [lora(2.0)]),
        "re-weighted": ("", [lora(-2.0)]),
        "evicted": ("", [lora(-2.0), evicted]),
        "paged, with a LoRA": ("", [lora(2.0), *paged]),
        "paged, without": ("", paged),
        "the LoRA removed": ("", []),
        "another resolution": ("larger ", []),
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(folder := tmp_path_factory.mktemp("server"))
    (folder / "scenes").mkdir()
    (folder / "scenes" / "__init__.py").write_text(NODES)
    server.add_pack(folder / "scenes")
    with server:
        yield server


def play(server, weight_format, nodes, token):
    loader = "SagePatchRandomModel", {"name": weight_format}
    return {
        name: server.run(sampling_workflow(inputs + weight_format, [*before, *nodes], STEPS, loader=loader))
        for name, (inputs, before) in scenes(token).items()
    }


@pytest.mark.parametrize("weight_format", [*FORMATS, H3])
def test_loras_eviction_paging_and_a_new_resolution(server, weight_format):
    """Stock's scatter is the furthest that it moves when only its exact attention kernel is swapped for another."""
    stock = play(server, weight_format, [], "stock")
    swapped = [play(server, weight_format, [("OtherExactAttention", {"kernel": name})], name) for name in KERNELS]
    ways = WAYS if weight_format != H3 else {"compiled": WAYS["compiled"]}
    ours = {way: play(server, weight_format, nodes, way) for way, nodes in ways.items()}
    assert "prepared for dynamic VRAM" in stock["plain"].log
    assert stock["paged, without"].paged_bytes < stock["plain"].paged_bytes
    errors = {name: ours["compiled"][name].error_against(stock[name]) for name in stock}
    scatter = max(each[name].error_against(stock[name]) for each in swapped for name in stock)
    print(f"{weight_format}: scatter {scatter:.3%}, errors", *(f"{error:.3%}" for error in errors.values()))
    tolerance = max(0.01, scatter)
    for way in ways:
        for name, outcome in ours[way].items():
            report, is_replayed = outcome.compile, way == "replayed" and "paged" not in name
            assert (report["compiled_calls"], report["eager_calls"]) == (BLOCKS * STEPS, 0), (name, outcome.log)
            assert bool(report["replayed_calls"]) == is_replayed, (way, name, outcome.log)
            assert "a layer is opaque" not in outcome.log and "Update SagePatch" not in outcome.log, name
            assert torch.equal(outcome.latent, ours["compiled"][name].latent), (way, name)
    assert max(errors.values()) <= tolerance, (errors, scatter)
    for one, other in (("plain", "a LoRA"), ("a LoRA", "re-weighted")):
        assert stock[one].error_against(stock[other]) > 3 * tolerance
    compiled_in = {name for name, outcome in ours["compiled"].items() if outcome.compile["graphs"]}
    assert compiled_in <= {"plain", "another resolution", *["a LoRA"] * (weight_format == "fp8")}
