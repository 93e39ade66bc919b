"""Small forms of the host's architectures. Import `host` first."""

from dataclasses import replace

from sagepatch.cli.instruments.architectures import ARCHITECTURES, Architecture

FLUX, WAN = ARCHITECTURES["small-flux"], ARCHITECTURES["small-wan"]
SMALL = {
    "flux": FLUX,
    "flux2": Architecture(
        "Flux2",
        {
            **FLUX.config, "image_model": "flux2", "axes_dim": [32] * 4, "in_channels": 128, "out_channels": 128,
            "patch_size": 1, "global_modulation": True, "mlp_silu_act": True, "qkv_bias": False, "ops_bias": False,
            "default_ref_method": "index", "txt_ids_dims": [3], "vec_in_dim": None, "guidance_embed": False,
        },
        (128, 10, 10), (20, 64),
    ),
    "wan": WAN,
    "sd15": ARCHITECTURES["small-sd"],
    "wan-i2v": replace(WAN, family="WAN21_I2V", config={**WAN.config, "model_type": "i2v", "in_dim": 36}),
    "causal-wan": replace(WAN, family="WAN21_CausalAR_T2V", config={**WAN.config, "causal_ar": True}),
    "sd3": Architecture(
        "SD3",
        {
            "in_channels": 16, "out_channels": 16, "patch_size": 2, "depth": 2, "input_size": None,
            "adm_in_channels": 32, "num_patches": 1024, "pos_embed_max_size": 32, "pos_embed_scaling_factor": None,
            "context_embedder_config": {
                "target": "torch.nn.Linear", "params": {"in_features": 64, "out_features": 128},
            },
        },
        (16, 20, 20), (20, 64), {"pooled_output": (32,)},
    ),
    "qwen-image": Architecture(
        "QwenImage",
        {"image_model": "qwen_image", "num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 64},
        (16, 1, 20, 20), (20, 64),
    ),
    "z-image": Architecture(
        "ZImage",
        {
            "image_model": "lumina2", "in_channels": 16, "dim": 256, "cap_feat_dim": 64, "n_layers": 2,
            "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "qk_norm": True, "axes_dims": [32, 48, 48],
            "axes_lens": [1536, 512, 512], "rope_theta": 256.0, "z_image_modulation": True, "time_scale": 1000.0,
            "pad_tokens_multiple": 32,
        },
        (16, 20, 20), (20, 64),
    ),
    "hunyuan-video": Architecture(
        "HunyuanVideo",
        {
            "image_model": "hunyuan_video", "in_channels": 16, "out_channels": 16, "vec_in_dim": 768,
            "context_in_dim": 64, "hidden_size": 256, "mlp_ratio": 4.0, "num_heads": 2, "depth": 1,
            "depth_single_blocks": 1, "axes_dim": [16, 56, 56], "theta": 256, "patch_size": [1, 2, 2],
            "qkv_bias": True, "guidance_embed": True, "byt5": False, "meanflow": False,
            "use_cond_type_embedding": False, "vision_in_dim": None, "meanflow_sum": False,
        },
        (16, 2, 14, 14), (20, 64), {"pooled_output": (768,)},
    ),
    "ltx": Architecture(
        "LTXV",
        {
            "image_model": "ltxv", "num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 64,
            "cross_attention_dim": 128, "caption_channels": 64,
        },
        (128, 2, 7, 7), (20, 64),
    ),
    "h3": Architecture(
        "MiniMaxH3",
        {
            **ARCHITECTURES["h3-int8-lora"].config, "num_layers": 2, "token_refiner_num_layers": 1, "hidden_size": 256,
            "num_attention_heads": 2, "ffn_hidden_size": 256, "text_dim": 64, "time_embed_hidden_size": 64,
        },
        (24, 2, 14, 14), (20, 64), audio=(32, 2, 8),
    ),
    "ltx-2": Architecture(
        "LTXAV",
        {
            **ARCHITECTURES["ltx-2-fp8"].config, "num_layers": 2, "num_attention_heads": 2,
            "audio_num_attention_heads": 2, "cross_attention_dim": 256, "audio_cross_attention_dim": 128,
            "caption_channels": 64,
        },
        (128, 2, 7, 7), (20, 128), audio=(8, 6, 16),
    ),
    "krea-2": Architecture(
        "Krea2",
        {
            "image_model": "krea2", "features": 256, "heads": 2, "kvheads": 1, "layers": 2, "txtlayers": 2,
            "txtdim": 128, "txtheads": 1, "txtkvheads": 1,
        },
        (16, 1, 20, 20), (20, 256),
    ),
    # It passes no options to attention, so the host looks for no override.
    "pixart": Architecture(
        "PixArtSigma",
        {
            "image_model": "pixart_sigma", "hidden_size": 128, "num_heads": 2, "depth": 2, "caption_channels": 64,
            "input_size": 20, "pe_interpolation": 1, "micro_condition": False,
        },
        (4, 36, 36), (20, 64),
    ),
}  # fmt: skip
