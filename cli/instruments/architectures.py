"""The models of the benchmark: ComfyUI's settings for each, the size of its inputs and the format of its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

FEWEST_SPARSE_TOKENS = 12_288  # Model Sparse Attention leaves shorter sequences dense.


@dataclass(frozen=True)
class Architecture:
    family: str  # A class in comfy.supported_models.
    config: Mapping[str, Any]
    latent: tuple[int, ...]
    text: tuple[int, int]  # Tokens and width.
    extra_conditions: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    weight_dtype: torch.dtype | None = None  # By default what the host makes of a bf16 checkpoint.
    lora_rank: int = 0
    quantised: str | None = None  # The format of the blocks' linear layers: "int8 ConvRot" or "scaled fp8".
    audio: tuple[int, ...] | None = None  # A second latent, sampled with the first.

    def with_depth(self, share: float) -> "Architecture":
        """A video model with that share of its blocks."""
        blocks = max(1, round(self.config["num_layers"] * share))
        return replace(self, config={**self.config, "num_layers": blocks})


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
Z_IMAGE = {
    "image_model": "lumina2", "in_channels": 16, "dim": 3840, "cap_feat_dim": 2560, "n_layers": 30, "n_heads": 30,
    "n_kv_heads": 30, "qk_norm": True, "axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512], "rope_theta": 256.0,
    "ffn_dim_multiplier": 8 / 3, "z_image_modulation": True, "time_scale": 1000.0, "pad_tokens_multiple": 32,
}  # fmt: skip
# The pruned checkpoint, which looks its modulation up in a table.
H3 = {"image_model": "minimax_h3", "num_layers": 50, "adaln_curve_grid": 1025, "time_embed_dim": 8}
# Without the text connectors, which run once before the steps.
LTX_2 = {
    "image_model": "ltxav", "num_layers": 48, "rope_type": "split", "frequencies_precision": "float64",
    "causal_temporal_positioning": True, "use_middle_indices_grid": True, "av_ca_timestep_scale_multiplier": 1000.0,
    "connector_num_layers": 0,
}  # fmt: skip

ARCHITECTURES = {
    "z-image-int8": Architecture("ZImage", Z_IMAGE, (16, 128, 128), (160, 2560), quantised="int8 ConvRot"),
    "h3-int8-lora": Architecture(
        "MiniMaxH3", H3, (24, 37, 30, 54), (384, 5120), lora_rank=128, quantised="int8 ConvRot", audio=(32, 2, 207)
    ),
    "ltx-2-fp8": Architecture(
        "LTXAV", LTX_2, (128, 16, 22, 40), (1024, 7680), quantised="scaled fp8", audio=(8, 126, 16)
    ),
    "wan-2.2-fp8-lora": replace(wan(5120, 13824, 40, (21, 60, 104), (512, 4096)), lora_rank=64, quantised="scaled fp8"),
    "wan-33-frames": wan(1536, 8960, 30, (9, 60, 104), (512, 4096)),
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
