"""What the FP16 Accumulation Guard does around a run and around each model call."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator

import comfy.model_management
import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...attention.request import check_choice
from ...compile_patches import config, earlier_graphs
from ...compile_patches.fp16_guard import accumulation_is_on, accumulation_off
from .editor import notices
from .scope import ModelArguments, Scope, patched_clone

KEY = "sagepatch.guard"
ACTIONS = ("disable", "warn", "error")
IS_ON = "fp16 accumulation is on (from --fast or another node)"


def patch_guard(model: ModelPatcher, action: str) -> ModelPatcher:
    check_choice("action", action, ACTIONS)
    return patched_clone(model, KEY, functools.partial(GuardScope, action))


class GuardScope(Scope):
    """`action` may also be "auto": keep accumulation for as long as that is known to be safe."""

    def __init__(self, action: str) -> None:
        self.action = action
        self._fp16_models: set[BaseModel] = set()

    @contextlib.contextmanager
    def around_run(self, model: BaseModel) -> Iterator[None]:
        try:
            yield
        finally:
            for in_fp16 in self._fp16_models:
                earlier_graphs.mark_graphs_safe(in_fp16.diffusion_model)

    def around_model_call(self, arguments: ModelArguments, proceed: Callable[[], Tensor]) -> Tensor:
        # Not before: a dtype set by a node is applied only when the model is loaded.
        if arguments.model.get_dtype_inference() == torch.float16 and arguments.model not in self._fp16_models:
            first, self._fp16_models = not self._fp16_models, self._fp16_models | {arguments.model}
            if first:
                _prepare_for_fp16(arguments.model)
        action = "disable" if self.action == "auto" and not config.can_emulate_casts() else self.action
        if accumulation_is_on():
            _respond(action)
        with config.applied(config.EMULATION), accumulation_off() if action == "disable" else contextlib.nullcontext():
            return proceed()


def _prepare_for_fp16(model: BaseModel) -> None:
    prefers_bf16 = model.model_config.supported_inference_dtypes[0] == torch.bfloat16
    if prefers_bf16 and getattr(comfy.model_management, "PRIORITIZE_FP16", False):
        notices.say_once(
            f"--fast has put {type(model).__name__}, a bf16 model, into fp16, where large values overflow. "
            "If pictures come out black, start without --fast, or set bf16 with the ModelComputeDtype node."
        )
    if not config.can_emulate_casts():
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
