"""A node pack for the templates' tests: ComfyUI's own networks, cut down and with random weights."""

import functools
import json
import runpy
from dataclasses import replace
from pathlib import Path
from unittest import mock

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import torch
from comfy.ldm.lightricks.latent_upsampler import LatentUpsampler
from comfy.ldm.lightricks.vae.audio_vae import AudioVAE
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.minimax import audio_vae as h3_audio
from comfy.ldm.minimax import vae as h3_video
from comfy.patcher_extension import WrappersMP

from sagepatch.cli.instruments import random_models
from sagepatch.nodes.host import scope

SMALL = runpy.run_path(str(Path(__file__).resolve().parents[2] / "support" / "architectures.py"))["SMALL"]
MODELS = {
    "z-image": SMALL["z-image"],
    "h3": SMALL["h3"],
    # It splits the small text encoder's 64 channels between picture and sound.
    "ltx-2": replace(SMALL["ltx-2"], config={**SMALL["ltx-2"].config, "caption_channels": 32}),
    # Unlike the small Wan of other tests, which would be handed its traced graphs.
    "wan-2.2": replace(SMALL["wan"], config={**SMALL["wan"].config, "ffn_dim": 256, "num_layers": 2}),
}
LTX_VIDEO = {
    "dims": 3, "latent_channels": 128, "patch_size": 4, "norm_layer": "pixel_norm", "latent_log_var": "uniform",
    "blocks": [["compress_all", 1]] * 3 + [["res_x", 1]], "encoder_base_channels": 8, "decoder_base_channels": 8,
}  # fmt: skip
LTX_SPECTROGRAM = {
    "double_z": True, "mel_bins": 64, "z_channels": 8, "resolution": 256, "in_channels": 2, "out_ch": 2, "ch": 8,
    "ch_mult": [1, 1, 1], "num_res_blocks": 1, "attn_resolutions": [], "mid_block_add_attention": False,
    "norm_type": "pixel", "causality_axis": "height",
}  # fmt: skip
LTX_AUDIO = {
    "audio_vae": {"model": {"params": {"ddconfig": LTX_SPECTROGRAM}}},
    "vocoder": {"upsample_initial_channel": 32},
}


def random_weights(network):
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(weight.shape, generator=generator) * weight[0].numel() ** -0.5
        if weight.ndim > 1
        else torch.full(weight.shape, 0.0 if name.endswith("bias") else 1.0)
        for name, weight in network.state_dict().items()
    }


def as_traced(executor, *args, **kwargs):
    """Real Dynamo, but its graphs run as traced: Inductor takes half a minute for each on a CPU."""
    lookup = torch._dynamo.lookup_backend
    with mock.patch("torch._dynamo.lookup_backend", lambda name: lookup("eager" if name == "inductor" else name)):
        return executor(*args, **kwargs)


def narrowed(module, name, **sizes):
    """The host has only one size for H3's VAEs."""
    return mock.patch.object(module, name, functools.partial(getattr(module, name), **sizes))


def h3_video_vae():
    with (
        narrowed(h3_video, "MiniMaxH3VideoVAE", ch=32, ch_mult=(1,) * 6, num_res_blocks=1),
        narrowed(h3_video, "ViT3DDecoder", num_layers=1, heads=1),
    ):
        return comfy.sd.VAE(random_weights(h3_video.MiniMaxH3VideoVAE()))


def h3_audio_vae():
    with narrowed(h3_audio, "MiniMaxH3AudioVAE", encoder_dim=2, latent_dim=64, decoder_dim=128):
        return comfy.sd.VAE(random_weights(h3_audio.MiniMaxH3AudioVAE()))


def ltx_video_vae():
    return comfy.sd.VAE(random_weights(VideoVAE(config=LTX_VIDEO)), metadata={"config": json.dumps({"vae": LTX_VIDEO})})


def ltx_audio_vae():
    metadata = {"config": json.dumps(LTX_AUDIO)}
    return comfy.sd.VAE(random_weights(AudioVAE(metadata)), metadata=metadata)


VAES = {"h3": h3_video_vae, "h3 audio": h3_audio_vae, "ltx-2": ltx_video_vae, "ltx-2 audio": ltx_audio_vae}


class SmallModel:
    RETURN_TYPES, FUNCTION, CATEGORY = ("MODEL",), "load", "tests"
    NOT_IDEMPOTENT = True  # Or the host's cache would make one model of Wan 2.2's two.

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"family": (list(MODELS),)}}

    def load(self, family):
        model = random_models.load(MODELS[family])
        model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "as traced", as_traced)
        return (scope.patched(model, timed=False),)  # So small a model gains nothing, and our nodes would step aside.


class SmallLora:
    RETURN_TYPES, FUNCTION, CATEGORY = ("MODEL",), "load", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def load(self, model):
        return (random_models.with_random_lora(model, rank=4),)


class SmallVae:
    RETURN_TYPES, FUNCTION, CATEGORY = ("VAE",), "load", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"family": (list(VAES),)}}

    def load(self, family):
        return (VAES[family](),)


class SmallUpscaler:
    RETURN_TYPES, FUNCTION, CATEGORY = ("LATENT_UPSCALE_MODEL",), "load", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def load(self):
        config = {"in_channels": 128, "mid_channels": 32, "num_blocks_per_stage": 1, "dims": 3}
        network = LatentUpsampler.from_config(config, comfy.ops.disable_weight_init)
        network.load_state_dict(random_weights(network))
        devices = comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device()
        return (comfy.model_patcher.ModelPatcher(network, *devices),)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (SmallModel, SmallLora, SmallVae, SmallUpscaler)}
