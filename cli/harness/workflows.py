"""Workflows in ComfyUI's API format: loader, patches, KSampler."""

import uuid
from collections.abc import Sequence
from typing import Any

from .server import Workflow

Node = tuple[str, dict[str, Any]]


def attention_node(**inputs: Any) -> Node:
    return "SagePatchAttention", {"backend": "auto", "precision": "balanced", **inputs}


def compile_node(**inputs: Any) -> Node:
    return "SagePatchCompile", {"fp16_accumulation": "auto", **inputs}


def trial_attention_node(kind: str) -> Node:
    return "SagePatchTrialAttention", {"kind": kind}


def keep_node(replayed: bool = False) -> Node:
    return "SagePatchKeepParts", {"replayed": replayed}


def paged_weights_node(gigabytes: float) -> Node:
    return "SagePatchPagedWeights", {"gigabytes": gigabytes}


def sampling_workflow(
    model: str, patches: Sequence[Node] = (), steps: int = 2, seed: int = 1, loader: Node | None = None, **sampler: Any
) -> Workflow:
    """`model` names one of the random-weight models. A `loader` takes its place, and gets its conditioning.

    `sampler` holds more of KSampler's inputs.
    """
    nodes: dict[str, Node] = {
        "inputs": ("SagePatchRandomInputs", {"name": model}),
        "loader": loader or ("SagePatchRandomModel", {"name": model}),
    }
    source = "loader"
    # The stopwatch's token is new each time, so that the host's cache never answers in the sampler's place.
    for number, (kind, inputs) in enumerate([*patches, ("SagePatchStopwatch", {"token": uuid.uuid4().hex})]):
        nodes[f"patch{number}"], source = (kind, {**inputs, "model": [source, 0]}), f"patch{number}"
    plain = {"seed": seed, "steps": steps, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    wires = {"model": [source, 0], "positive": ["inputs", 0], "negative": ["inputs", 0], "latent_image": ["inputs", 1]}
    nodes["sampler"] = "KSampler", {**plain, **sampler, **wires}
    nodes["save"] = "SaveLatent", {"samples": ["readings", 0], "filename_prefix": "latent"}
    nodes["readings"] = "SagePatchReadings", {"samples": ["sampler", 0]}
    return {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in nodes.items()}
