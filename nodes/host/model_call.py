"""One call of a diffusion model as ComfyUI makes it, and what tells one model's verdict from another's."""

import contextlib
import importlib
import importlib.metadata
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import Any

import comfy.model_management
import torch
from comfy.model_base import BaseModel

from ...runtime.parts import ModelCall
from ...runtime.storage import digest
from ...runtime.tensors import tensors_in
from .allocation_recorder import abandon_recording
from .editor import notices

KEY = "sagepatch"  # Of our wrappers.
Options = dict[str, Any]
LIBRARIES = ("triton", "triton-windows", "comfy-kitchen", "comfy-aimdo")


@dataclass
class HostCall(ModelCall):
    model: BaseModel  # Looked up at each call: a multi-GPU clone shares the wrappers, not the modules.
    options: Options  # The call's transformer_options.
    conditions: dict[str, Any]
    left_out: Options = field(default_factory=dict)  # Other nodes' options, in a call that is made without them.

    def attributes(self) -> dict[str, Any]:
        return vars(self.model.diffusion_model)

    def recover(self) -> None:
        with notices.optional("clearing up after a failed model call"):
            abandon_recording()
            if self.device.type == "cuda":  # A failed allocation leaves an error behind for the next kernel.
                comfy.model_management.discard_cuda_async_error()
            comfy.model_management.soft_empty_cache()  # It also waits for the copies that are under way.
            if pager := optional_module("dynamic_vram", "fetching paged weights for a graph"):
                pager.forget_unfinished_fetches(self.model.diffusion_model, self.device)

    def latent_size(self) -> int:
        size = sum(x.numel() for x in tensors_in([self.args, list(self.kwargs.values())]) if x.ndim > 3)
        return size or next(tensors_in(self.args)).numel()

    def subject(self) -> tuple[object, ...]:
        """The model, how its weights are held, the size in steps of 2, and the host's versions."""
        parameters, patcher = list(self.model.diffusion_model.parameters()), self.model.current_patcher
        weights = [(x.shape, x.dtype, type(x).__name__, getattr(x, "_layout_cls", None)) for x in parameters]
        # Two checkpoints of one architecture differ in any vector. The shortest is the cheapest to read.
        vectors = [x for x in parameters if x.ndim == 1 and not x.is_meta]
        mark = min(vectors, key=torch.numel)[:8].float().tolist() if vectors else None
        held = (patcher.is_dynamic(), bool(patcher.patches), getattr(self.model, "model_lowvram", False))
        size = self.latent_size()
        dtype = str(self.model.get_dtype_inference())
        return type(self.model).__name__, digest(weights), mark, held, dtype, round(math.log2(size)), _versions()


@cache
def _versions() -> tuple[object, ...]:
    """With ComfyUI's own attention function, which its launch flags choose."""
    versions = [getattr(sys.modules.get("comfyui_version"), "__version__", "")]
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(importlib.metadata.version(name))
    attention = getattr(sys.modules.get("comfy.ldm.modules.attention"), "optimized_attention", None)
    return *versions, getattr(attention, "__name__", "")


def optional_module(name: str, feature: str) -> ModuleType | None:
    """One of the files beside this one that import ComfyUI's insides."""
    with notices.optional(feature):
        return importlib.import_module(f"{__package__}.{name}")
    return None


def options_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Options:
    """The transformer_options, wherever a function takes them."""
    return next((x for x in (*kwargs.values(), *args) if type(x) is dict and "wrappers" in x), {})


def add_innermost(options: Options, kind: str, wrapper: Callable[..., Any]) -> None:
    """The dicts of wrappers may be shared, so they are copied."""
    wrappers = options.get("wrappers", {})
    others = {key: each for key, each in wrappers.get(kind, {}).items() if key != KEY}
    options["wrappers"] = {**wrappers, kind: {**others, KEY: [wrapper]}}
