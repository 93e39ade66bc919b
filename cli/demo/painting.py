"""Samples the trained model on a server, through ComfyUI's own loader."""

import shutil
from collections.abc import Sequence

from ..errors import CommandError
from ..harness.server import Outcome, Server
from ..harness.workflows import Node, sampling_workflow
from .model import WEIGHTS

STEPS = 20


def require_weights() -> None:
    if not WEIGHTS.is_file():
        raise CommandError(
            "This copy of SagePatch lacks the small trained model, which the Comfy Registry's archive leaves out. "
            "Run this from a git clone of SagePatch."
        )


def paint(server: Server, patches: Sequence[Node], prompt: str, seed: int, steps: int = STEPS) -> Outcome:
    """The outcome's `latent` is the picture: (1, 3, height, width), from 0 to 1."""
    installed = server.folder / "models" / "diffusion_models" / WEIGHTS.name
    if not installed.exists():
        installed.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(WEIGHTS, installed)
    loader = "UNETLoader", {"unet_name": WEIGHTS.name, "weight_dtype": "default"}
    workflow = sampling_workflow(WEIGHTS.stem, patches, steps, seed, loader)
    workflow["inputs"] = {"class_type": "SagePatchDemoInputs", "inputs": {"prompt": prompt}}
    workflow["decode"] = {"class_type": "SagePatchDemoDecode", "inputs": {"samples": ["sampler", 0]}}
    workflow["save"]["inputs"]["samples"] = ["decode", 0]
    return server.run(workflow)
