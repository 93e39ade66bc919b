"""Small checkpoints for the host's own loader."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from sagepatch.cli.harness.workflows import sampling_workflow

from .host import SMALL, random_models

OVERFLOW = replace(SMALL["flux"], config={**SMALL["flux"].config, "depth": 1, "depth_single_blocks": 1})
IN_FP16 = ("ModelComputeDtype", {"dtype": "fp16"})
STOCK_COMPILE = ("TorchCompileModel", {"backend": "inductor"})
compiles_fp16 = pytest.mark.skipif(
    torch.__version__ < "2.9" and not torch.cuda.is_available(),
    reason="in torch 2.7 and 2.8, Inductor's CPU backend raises when it emulates fp16 casts",
)
MODELS_PACK = f"""
import runpy
from sagepatch.cli.instruments.architectures import ARCHITECTURES

ARCHITECTURES.update(runpy.run_path({str(Path(__file__).with_name("architectures.py"))!r})["SMALL"])
NODE_CLASS_MAPPINGS = {{}}
"""


def save(folder, name, weights, **metadata):
    (folder / "models/diffusion_models").mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / f"models/diffusion_models/{name}.safetensors", metadata or None)


def weights_of(architecture, dtype=torch.float32):
    return random_models.random_weights(architecture, dtype, torch.device("cpu"))


def write_small_models(folder):
    save(folder, "small-flux", weights_of(SMALL["flux"]))
    save(folder, "small-sd", weights_of(SMALL["sd15"]))
    save(folder, "small-wan", weights_of(SMALL["wan"]), config=json.dumps({"transformer": {"text_dim": 64}}))


def write_overflowing_flux(folder):
    """One channel passes fp16's 65,504 in each: an output of 40,000 times a gate near 4."""
    width, channel = 256, 7
    places = {
        "double": ("double_blocks.0.txt_mlp.2.bias", "double_blocks.0.txt_mod.lin.bias", 5),
        "single": ("single_blocks.0.linear2.bias", "single_blocks.0.modulation.lin.bias", 2),
    }
    for block, (output, modulation, gate) in places.items():
        weights = weights_of(OVERFLOW, torch.float16)
        weights[output][channel], weights[modulation][gate * width + channel] = 40_000, 4
        save(folder, f"overflow-{block}", weights)


def from_file(name, patches=(), **options):
    loader = ("UNETLoader", {"unet_name": f"{name}.safetensors", "weight_dtype": "default"})
    return sampling_workflow("small-flux" if "overflow" in name else name, patches, loader=loader, **options)


def add_small_models(server):
    """Lets its random-model loader make every small architecture."""
    (server.folder / "small_models").mkdir()
    (server.folder / "small_models" / "__init__.py").write_text(MODELS_PACK)
    server.add_pack(server.folder / "small_models")
