"""ComfyUI's real architectures with seeded random weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import torch
from torch import Tensor

from ...compile_patches.blocks import is_linear


@dataclass(frozen=True)
class Architecture:
    family: str  # A class in comfy.supported_models.
    config: Mapping[str, Any]
    latent: tuple[int, ...]
    text: tuple[int, int]  # Tokens and width.
    extra_conditions: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    weight_dtype: torch.dtype | None = None  # By default what the host makes of a bf16 checkpoint.
    lora_rank: int = 0


def flux(width: int, double: int, single: int, pixels: int, text: tuple[int, int]) -> Architecture:
    config = {
        "image_model": "flux", "hidden_size": width, "num_heads": width // 128, "depth": double,
        "depth_single_blocks": single, "context_in_dim": text[1], "vec_in_dim": 768, "in_channels": 16,
        "out_channels": 16, "patch_size": 2, "mlp_ratio": 4.0, "axes_dim": [16, 56, 56], "theta": 10000,
        "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": [],
    }  # fmt: skip
    return Architecture("Flux", config, (16, pixels // 8, pixels // 8), text, {"pooled_output": (768,)})


def wan(width: int, hidden: int, blocks: int, latent: tuple[int, int, int], text: tuple[int, int]) -> Architecture:
    config = {
        "image_model": "wan2.1", "model_type": "t2v", "dim": width, "ffn_dim": hidden, "num_heads": width // 128,
        "num_layers": blocks, "text_dim": text[1], "in_dim": 16, "out_dim": 16, "patch_size": (1, 2, 2),
    }  # fmt: skip
    return Architecture("WAN21_T2V", config, (16, *latent), text)


UNET = {
    "use_checkpoint": False, "image_size": 32, "use_spatial_transformer": True, "legacy": False, "in_channels": 4,
    "out_channels": 4, "model_channels": 320, "use_temporal_attention": False, "use_temporal_resblock": False,
}  # fmt: skip
# SD 1.5 with one level, which has its head size of 40.
SMALL_SD = {
    **UNET, "num_res_blocks": [1], "channel_mult": [1], "transformer_depth": [1], "transformer_depth_output": [1, 1],
    "transformer_depth_middle": -1, "context_dim": 768, "use_linear_in_transformer": False, "adm_in_channels": None,
}  # fmt: skip
SDXL = {
    **UNET, "num_res_blocks": [2, 2, 2], "channel_mult": [1, 2, 4], "transformer_depth": [0, 0, 2, 2, 10, 10],
    "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10], "transformer_depth_middle": 10, "context_dim": 2048,
    "use_linear_in_transformer": True, "num_classes": "sequential", "adm_in_channels": 2816,
}  # fmt: skip

ARCHITECTURES = {
    "flux": flux(3072, 19, 38, 1024, (512, 4096)),
    "wan": wan(1536, 8960, 30, (21, 60, 104), (512, 4096)),
    "wan-14b": wan(5120, 13824, 40, (21, 90, 160), (512, 4096)),
    "sdxl": Architecture("SDXL", SDXL, (4, 128, 128), (77, 2048), {"pooled_output": (1280,)}),
    "demo-wan": wan(768, 3072, 4, (21, 60, 104), (512, 4096)),
    "small-flux": flux(256, 2, 2, 160, (20, 64)),
    "small-wan": wan(256, 512, 3, (2, 14, 16), (20, 64)),
    "small-sd": Architecture("SD15", SMALL_SD, (4, 10, 10), (77, 768)),
}
ARCHITECTURES["flux-fp8-lora"] = replace(ARCHITECTURES["flux"], weight_dtype=torch.float8_e4m3fn, lora_rank=16)


def _model_config(architecture: Architecture, dtype: torch.dtype, compute_dtype: torch.dtype | None = None) -> Any:
    config = getattr(comfy.supported_models, architecture.family)(dict(architecture.config))
    config.set_inference_dtype(dtype, compute_dtype)
    return config


def random_weights(architecture: Architecture, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    """Drawn on the GPU if there is one, and kept on `device`."""
    # Under dynamic VRAM the host's layers have no weights, and so no shapes, until they are loaded.
    dynamic, comfy.memory_management.aimdo_enabled = comfy.memory_management.aimdo_enabled, False
    try:
        skeleton = _model_config(architecture, torch.float32).get_model({}, device=torch.device("meta"))
    finally:
        comfy.memory_management.aimdo_enabled = dynamic
    generator = torch.Generator(comfy.model_management.get_torch_device()).manual_seed(0)
    weights = {}
    for name, template in skeleton.diffusion_model.state_dict().items():
        noise = torch.randn(template.shape, generator=generator, device=generator.device)
        if name.endswith(("modulation", "scale_shift_table")):
            noise *= 0.5
        elif template.ndim > 1:
            noise *= template[0].numel() ** -0.5
        else:
            noise = noise * 0.02 + (0 if name.endswith("bias") else 1)
        weights[name] = noise.to(dtype).to(device)
    return weights


def load(architecture: Architecture, disable_dynamic: bool = False) -> Any:
    """A ModelPatcher, as the host's loader would make it."""
    management = comfy.model_management
    device, offload = management.get_torch_device(), management.unet_offload_device()
    supported = getattr(comfy.supported_models, architecture.family).supported_inference_dtypes
    dtype = architecture.weight_dtype or management.unet_dtype(
        model_params=1, supported_dtypes=supported, weight_dtype=torch.bfloat16
    )
    config = _model_config(architecture, dtype, management.unet_manual_cast(dtype, device, supported))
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
        if "blocks." in name and is_linear(layer):
            up, down = (
                torch.randn(size, rank, generator=generator) for size in (layer.out_features, layer.in_features)
            )
            lora[f"{name}.lora_up.weight"] = (up * 0.2 * rank**-0.5).bfloat16()
            lora[f"{name}.lora_down.weight"] = (down.T * layer.in_features**-0.5).contiguous().bfloat16()
    return comfy.sd.load_lora_for_models(patcher, None, lora, strength, 0)[0]


def random_inputs(architecture: Architecture) -> tuple[list[Any], dict[str, Tensor]]:
    """The conditioning and an empty latent."""
    generator = torch.Generator().manual_seed(1)
    extras = {
        name: torch.randn(1, *shape, generator=generator) for name, shape in architecture.extra_conditions.items()
    }
    text = torch.randn(1, *architecture.text, generator=generator)
    return [[text, extras]], {"samples": torch.zeros(1, *architecture.latent)}
