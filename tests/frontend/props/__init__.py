"""A node pack for these tests: loaders with small random models in them, and a node that plants a fault."""

import functools
import json
import time
import types
from pathlib import Path

import comfy.ldm.modules.attention
import comfy.ldm.wan.vae
import comfy.model_management
import comfy.sd
import comfy.taesd.taesd
import comfy.text_encoders.flux
import torch
from comfy.patcher_extension import WrappersMP

from sagepatch.attention.backends import BACKENDS
from sagepatch.cli.instruments import random_models
from sagepatch.cli.instruments.architectures import ARCHITECTURES, SMALL_SD, Architecture
from sagepatch.nodes.host import scope
from sagepatch.nodes.host.editor import notices

MARKUP = '<img src="" id="planted-markup"><b>bold</b>'
TEXT_TOKENS, TEXT_WIDTH, POOLED_WIDTH = 20, 64, 768
SDXL = {"use_linear_in_transformer": True, "context_dim": TEXT_WIDTH, "adm_in_channels": POOLED_WIDTH + 6 * 256}
FAMILIES = {
    "flux": ARCHITECTURES["small-flux"],
    "wan": ARCHITECTURES["small-wan"],
    "sdxl": Architecture("SDXL", {**SMALL_SD, **SDXL, "num_classes": "sequential"}, (), ()),
}


def randomised(module):
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.state_dict().items():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith(("bias", "shift")):
            weight.copy_(noise * 0.02)
        elif weight.ndim <= 1 or name.endswith("gamma"):
            weight.copy_(1 + noise * 0.02)
        else:
            weight.copy_(noise * weight[0].numel() ** -0.5)
    return module


@functools.cache
def small_clip():
    """Flux's two text encoders, cut down. All three small models take their width."""
    options = {
        "t5xxl_model_config": {"d_model": TEXT_WIDTH, "d_ff": 64, "num_heads": 1, "num_layers": 1},
        "clip_l_model_config": {"num_hidden_layers": 1, "intermediate_size": 64},
        "dtype": torch.float32,
    }
    flux = comfy.text_encoders.flux
    target = types.SimpleNamespace(params={}, clip=flux.flux_clip(), tokenizer=flux.FluxTokenizer)
    clip = comfy.sd.CLIP(target, model_options=options)
    randomised(clip.cond_stage_model)
    clip.set_tokenizer_option("t5xxl_min_length", TEXT_TOKENS)
    return clip


def small_vae(family):
    if family == "wan":
        network = comfy.ldm.wan.vae.WanVAE(8, 16, [1, 2, 4, 4], 2, [], [False, True, True])
    else:
        network = comfy.taesd.taesd.TAESD(latent_channels=16 if family == "flux" else 4)
    return comfy.sd.VAE(sd=randomised(network).state_dict())


class SmallCheckpoint:
    RETURN_TYPES, FUNCTION, CATEGORY = ("MODEL", "CLIP", "VAE"), "load", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"family": (list(FAMILIES),)}}

    def load(self, family):
        # So small a model gains nothing, and our nodes would step aside.
        return scope.patched(random_models.load(FAMILIES[family]), timed=False), small_clip(), small_vae(family)


def with_accumulation(executor, *args, **kwargs):
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        return executor(*args, **kwargs)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


def with_failing_kernel(executor, *args, **kwargs):
    backend = BACKENDS["triton_int8"]

    def run(operands, call, variant):
        if call.queries == TEXT_TOKENS + 10 * 10:  # The small Flux's own calls, and not the kernel's trial.
            raise RuntimeError(MARKUP)
        return type(backend).run(backend, operands, call, variant)

    backend.run = run
    try:
        return executor(*args, **kwargs)
    finally:
        del backend.run


def slowly(executor, *args, **kwargs):
    time.sleep(0.4)
    return executor(*args, **kwargs)


def with_ballast(executor, x, *args, **kwargs):
    ballast = torch.ones(2**29, dtype=torch.uint8, device=x.device)
    time.sleep(0.05)
    return executor(x * ballast[0], *args, **kwargs)


def cancelled(executor, *args, **kwargs):
    executor(*args, **kwargs)
    raise comfy.model_management.InterruptProcessingException


def taking_every_call(_, *args, **kwargs):
    return comfy.ldm.modules.attention.attention_pytorch(*args, **kwargs)


WRAPPERS = {
    "fp16 accumulation": (WrappersMP.OUTER_SAMPLE, with_accumulation),
    "failing kernel": (WrappersMP.OUTER_SAMPLE, with_failing_kernel),
    "result 5% larger": (WrappersMP.OUTER_SAMPLE, lambda executor, *a, **k: executor(*a, **k) * 1.05),
    "result is NaN": (WrappersMP.OUTER_SAMPLE, lambda executor, *a, **k: executor(*a, **k) * torch.nan),
    "0.4 s a step": (WrappersMP.APPLY_MODEL, slowly),
    "fails": (WrappersMP.APPLY_MODEL, lambda executor, *a, **k: executor(*a, **k)[1000]),
    "is cancelled": (WrappersMP.APPLY_MODEL, cancelled),
    "half a GiB more": (WrappersMP.APPLY_MODEL, with_ballast),
}


class PlantedFault:
    RETURN_TYPES, FUNCTION, CATEGORY = ("MODEL",), "plant", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "fault": (["none", "another override", *WRAPPERS],)}}

    def plant(self, model, fault):
        model = model.clone()
        if fault == "another override":
            model.model_options["transformer_options"]["optimized_attention_override"] = taking_every_call
        elif fault != "none":
            kind, wrapper = WRAPPERS[fault]
            model.add_wrapper_with_key(kind, "planted", wrapper)
        return (model,)


class ShowCompileOptions:
    """What a patch would compile with. Compiling each choice would take minutes."""

    RETURN_TYPES, FUNCTION, CATEGORY, OUTPUT_NODE = (), "show", "tests", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def show(self, model):
        return {"ui": {"text": [" ".join(map(str, scope.patches_of(model).compile.options))]}}


class RecordedReports:
    """Publishes reports that were recorded on a GPU, each for a node, or for the launch flag."""

    RETURN_TYPES, FUNCTION, CATEGORY, OUTPUT_NODE = (), "publish", "tests", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"reports": ("STRING",)}}

    @classmethod
    def IS_CHANGED(cls, reports):
        return time.time()

    def publish(self, reports):
        recorded = json.loads((Path(__file__).resolve().parents[1] / "saved" / "gpu-reports.json").read_bytes())
        for node, kind, name in json.loads(reports):
            with notices.speaking_for({kind: node}):
                notices.publish(kind, name, report := recorded[name][kind], bool(report.get("redone")))
        return {}


NODE_CLASS_MAPPINGS = {
    node.__name__: node for node in (SmallCheckpoint, PlantedFault, ShowCompileOptions, RecordedReports)
}
