"""What the FP16 Accumulation Guard does around a run and around each model call."""

import contextlib
import logging
from collections.abc import Iterator

import comfy.model_management
import torch
from comfy.model_base import BaseModel

from ...compile_patches import config, earlier_graphs
from ...compile_patches.fp16_guard import accumulation_is_on, accumulation_off
from .editor import notices

ACTIONS = ("disable", "warn", "error")
IS_ON = "fp16 accumulation is on (from --fast or another node)"


def watch(model: BaseModel, until_run_ends: contextlib.ExitStack) -> None:
    """At a model's first call. Not before: a dtype set by a node is applied only when the model is loaded."""
    with notices.optional("finding graphs that were compiled without the guard"):
        if model.get_dtype_inference() == torch.float16:
            _prepare_for_fp16(model)
        until_run_ends.enter_context(earlier_graphs.new_graphs_are_safe(model.diffusion_model))


@contextlib.contextmanager
def guarded(action: str, check_failed: bool) -> Iterator[None]:
    """Surrounds a model call. `action` may also be "auto": keep accumulation while that is known to be safe."""
    if action == "auto" and (check_failed or config.missing(config.EMULATION)):
        action = "disable"
    if accumulation_is_on():
        _respond(action)
    with config.applied(config.EMULATION), accumulation_off() if action == "disable" else contextlib.nullcontext():
        yield


def _prepare_for_fp16(model: BaseModel) -> None:
    prefers_bf16 = model.model_config.supported_inference_dtypes[0] == torch.bfloat16
    if prefers_bf16 and getattr(comfy.model_management, "PRIORITIZE_FP16", False):
        notices.say_once(
            f"--fast has put {type(model).__name__}, a bf16 model, into fp16, where large values overflow. "
            "If pictures come out black, start without --fast, or set bf16 with the ModelComputeDtype node."
        )
    if config.missing(config.EMULATION):
        notices.say_once("this torch cannot make compiled fp16 models round like uncompiled ones. Update torch.")
    if earlier_graphs.drop_unsafe_graphs(model.diffusion_model):
        notices.say_once(
            "this model was compiled earlier without the guard, and such graphs cannot be cured. "
            "They were dropped and are compiled again now. If you still get noise, restart ComfyUI."
        )


def _respond(action: str) -> None:
    if action == "error":
        raise RuntimeError(
            f"{IS_ON}, and the guard is set to stop. Set its action to `disable`, or start without --fast."
        )
    if action == "warn":
        notices.say_once(f"{IS_ON}. It is faster but less exact; if pictures suffer, set the guard to `disable`.")
    elif action == "disable":
        notices.say_once(f"{IS_ON}. It is turned off while this model runs; no action is needed.", logging.INFO)
    else:
        notices.say_once(
            f"{IS_ON}. It is kept for its speed, and compiled blocks round like uncompiled ones; no action is needed.",
            logging.INFO,
        )
