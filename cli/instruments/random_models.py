"""ComfyUI's real architectures with seeded random weights."""

import json
import re
from dataclasses import replace
from typing import Any

import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import torch
from comfy.nested_tensor import NestedTensor
from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from ...compile_patches.blocks import is_linear
from .architectures import Architecture

IN_A_BLOCK = re.compile(r"(blocks|layers|refiner)\.\d+\..*\.weight")
ROTATION_GROUP = 256


def _model_config(architecture: Architecture, dtype: torch.dtype, compute_dtype: torch.dtype | None = None) -> Any:
    config = getattr(comfy.supported_models, architecture.family)(dict(architecture.config))
    config.set_inference_dtype(dtype, compute_dtype)
    if architecture.quantised:
        config.quant_config = {"mixed_ops": True}
    return config


def random_weights(architecture: Architecture, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    """Drawn on the GPU if there is one, and kept on `device`."""
    # Under dynamic VRAM the host's layers have no weights, and so no shapes, until they are loaded.
    dynamic, comfy.memory_management.aimdo_enabled = comfy.memory_management.aimdo_enabled, False
    try:
        config = _model_config(replace(architecture, quantised=None), torch.float32)
        skeleton = config.get_model({}, device=torch.device("meta"))
    finally:
        comfy.memory_management.aimdo_enabled = dynamic
    generator = torch.Generator(comfy.model_management.get_torch_device()).manual_seed(0)
    weights: dict[str, Tensor] = {}
    for name, template in skeleton.diffusion_model.state_dict().items():
        noise = torch.randn(template.shape, generator=generator, device=generator.device)
        if name.endswith(("modulation", "scale_shift_table")):
            noise *= 0.5
        elif template.ndim > 1:
            noise *= template[0].numel() ** -0.5
        else:
            noise = noise * 0.02 + (0 if name.endswith("bias") else 1)
        stored = {name: noise.to(dtype)}
        if architecture.quantised and IN_A_BLOCK.search(name) and noise.ndim == 2 and noise.shape[1] >= ROTATION_GROUP:
            entries = _quantised(stored[name], architecture.quantised)
            stored = {name.removesuffix("weight") + key: tensor for key, tensor in entries.items()}
        # The host reads a layer's settings through NumPy, so they stay on the CPU.
        weights |= {key: tensor if key.endswith("comfy_quant") else tensor.to(device) for key, tensor in stored.items()}
    return weights


def _quantised(weight: Tensor, weight_format: str) -> dict[str, Tensor]:
    """One layer's entries in a quantised checkpoint."""
    settings: dict[str, Any]
    if weight_format == "int8 ConvRot":
        settings = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": ROTATION_GROUP}
        packed = QuantizedTensor.from_float(weight, "TensorWiseINT8Layout", per_channel=True, convrot=True)
    else:
        settings = {"format": "float8_e4m3fn"}
        packed = QuantizedTensor.from_float(weight, "TensorCoreFP8E4M3Layout", scale="recalculate")
    encoded = torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)
    return {**packed.state_dict("weight"), "comfy_quant": encoded}


def load(architecture: Architecture, disable_dynamic: bool = False) -> Any:
    """A ModelPatcher, as the host's loader would make it."""
    management = comfy.model_management
    device, offload = management.get_torch_device(), management.unet_offload_device()
    supported = getattr(comfy.supported_models, architecture.family).supported_inference_dtypes
    dtype = architecture.weight_dtype or management.unet_dtype(
        model_params=1, supported_dtypes=supported, weight_dtype=None if architecture.quantised else torch.bfloat16
    )
    compute_dtype = management.unet_manual_cast(None if architecture.quantised else dtype, device, supported)
    config = _model_config(architecture, dtype, compute_dtype)
    model = config.get_model({})
    patcher_class = comfy.model_patcher.ModelPatcher if disable_dynamic else comfy.model_patcher.CoreModelPatcher
    patcher = patcher_class(model, load_device=device, offload_device=offload)
    if offload.type != "cpu":
        model.diffusion_model.to_empty(device=offload)  # Spares the copy of 24 GB that hold nothing yet.
        model.to(offload)
    model.load_model_weights(random_weights(architecture, dtype, offload), assign=patcher.is_dynamic())
    patcher.cached_patcher_init = (load, (replace(architecture, lora_rank=0),))
    return with_random_lora(patcher, architecture.lora_rank) if architecture.lora_rank else patcher


def with_random_lora(patcher: Any, rank: int, seed: int = 2, strength: float = 1.0) -> Any:
    """A LoRA on every linear layer of every block, applied as the host's LoRA loader does."""
    generator, lora = torch.Generator().manual_seed(seed), {}
    for name, layer in patcher.model.named_modules():
        if "blocks." in name and is_linear(layer) and layer.in_features > rank:
            up, down = (
                torch.randn(size, rank, generator=generator) for size in (layer.out_features, layer.in_features)
            )
            lora[f"{name}.lora_up.weight"] = (up * 0.2 * rank**-0.5).bfloat16()
            lora[f"{name}.lora_down.weight"] = (down.T * layer.in_features**-0.5).contiguous().bfloat16()
    return comfy.sd.load_lora_for_models(patcher, None, lora, strength, 0)[0]


def random_inputs(architecture: Architecture) -> tuple[list[Any], dict[str, Any]]:
    """The conditioning and an empty latent."""
    generator = torch.Generator().manual_seed(1)
    extras = {
        name: torch.randn(1, *shape, generator=generator) for name, shape in architecture.extra_conditions.items()
    }
    text = torch.randn(1, *architecture.text, generator=generator)
    latent = torch.zeros(1, *architecture.latent)
    if architecture.audio:
        latent = NestedTensor((latent, torch.zeros(1, *architecture.audio)))
    return [[text, extras]], {"samples": latent}
