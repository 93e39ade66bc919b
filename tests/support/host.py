"""The real ComfyUI, imported into the tests' process."""

import asyncio
import contextlib
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch

from sagepatch.cli.comfyui import find_comfyui

sys.path.insert(0, str(find_comfyui()))
from comfy.cli_args import args

args.cpu, args.use_pytorch_cross_attention = not torch.cuda.is_available(), True

import comfy.controlnet  # noqa: E402
import comfy.ops  # noqa: E402
import comfy.sample  # noqa: E402
import comfy.utils  # noqa: E402
from comfy.cldm.cldm import ControlNet  # noqa: E402

from sagepatch.cli.instruments import random_models  # noqa: E402
from sagepatch.cli.instruments.instrument_nodes import KeepParts, TrialAttention  # noqa: E402
from sagepatch.nodes.attention_patch import SagePatchAttention  # noqa: E402
from sagepatch.nodes.compile_model import SagePatchCompile  # noqa: E402
from sagepatch.nodes.extension import SagePatchExtension  # noqa: E402
from sagepatch.nodes.fp16_guard import SagePatchFP16Guard  # noqa: E402

from .architectures import SMALL  # noqa: E402


@dataclass
class Sampled:
    latent: torch.Tensor
    attention: dict
    compile: dict
    log: str

    def error_against(self, other):
        return float((self.latent - other.latent).norm() / other.latent.norm())


@contextlib.contextmanager
def listening():
    records, handler, log = [], logging.Handler(), logging.getLogger("sagepatch")
    handler.emit = records.append
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield records
    finally:
        log.removeHandler(handler)


class Fixture:
    """A small model with random weights, in fp32 so that rounding hides nothing."""

    def __init__(self, name, weight_dtype=torch.float32):
        self.architecture = replace(SMALL[name], weight_dtype=weight_dtype)
        with torch.inference_mode():
            self.model = random_models.load(self.architecture)
            if self.architecture.family == "Krea2":  # It stores a norm's scale less one.
                for name, weight in self.model.model.named_parameters():
                    weight -= float(name.endswith(".scale"))
        if weight_dtype == torch.float16:  # On the CPU the host would compute in fp32.
            self.model.set_model_compute_dtype(weight_dtype)

    def sample(self, model=None, seed=1, steps=2, cfg=1.0, conditions=None, callback=None, **sizes):
        positive, latent = random_models.random_inputs(replace(self.architecture, **sizes))
        positive[0][1].update(conditions or {})
        negative = [[positive[0][0] * 0, positive[0][1]]]
        latent = latent["samples"]
        with torch.inference_mode(), listening() as records:
            result = comfy.sample.sample(
                model or self.model, comfy.sample.prepare_noise(latent, seed), steps, cfg, "euler", "simple",
                positive, negative, latent, callback=callback, disable_pbar=True, seed=seed,
            )  # fmt: skip
        reports = {kind: data for record in records for kind, data in getattr(record, "sagepatch", {}).items()}
        log = "\n".join(record.getMessage() for record in records)
        result = comfy.utils.pack_latents(result.unbind())[0] if result.is_nested else result
        return Sampled(result, reports.get("attention", {}), reports.get("compile", {}), log)

    def assert_matches_stock(self, sampled, tolerance, **options):
        """Also proves that it could fail: without attention the latent is three times further off than allowed."""
        stock = self.sample(**options)
        assert (
            self.sample(TrialAttention.execute(self.model, "zeroed")[0], **options).error_against(stock) > 3 * tolerance
        )
        assert sampled.error_against(stock) < tolerance


def offered_nodes():
    """On a thread of its own, since the browser's tests leave an event loop running on this one."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(asyncio.run, SagePatchExtension().get_node_list()).result()


def kept(model, replayed=False):
    """Small models gain nothing, so our nodes would step aside."""
    return KeepParts.execute(model, replayed)[0]


def patched(model, backend="triton_int8", **inputs):
    return kept(SagePatchAttention.execute(model, backend, **inputs)[0])


def compiled(model, **inputs):
    return kept(SagePatchCompile.execute(model, **inputs)[0])


def guarded(model, action="disable"):
    return SagePatchFP16Guard.execute(model, action)[0]


def with_override(model, override):
    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    return model


def with_controlnet(unet):
    """Conditions that bring a real ControlNet with random weights."""
    config = {**unet.model.model.model_config.unet_config, "transformer_depth_middle": 1, "hint_channels": 3}
    del config["out_channels"]
    network = ControlNet(**config, operations=comfy.ops.manual_cast).requires_grad_(False)
    for weight in network.parameters():
        weight.normal_(0, weight[0].numel() ** -0.5 / 2)
    control = comfy.controlnet.ControlNet(network, load_device=unet.model.load_device)
    return {"control": control.set_cond_hint(torch.rand(1, 3, 80, 80))}


def ran_compiled(sampled):
    report = sampled.compile
    return report["compiled_calls"] > 0 and not (
        report["eager_calls"] or report["fallbacks"] or report["stepped_aside"]
    )
