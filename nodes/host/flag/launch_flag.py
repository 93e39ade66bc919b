"""--use-sage-attention: gives every diffusion model our attention, with no node in the workflow."""

import functools
import logging
import os
import sys
from dataclasses import replace
from typing import Any

import comfy.ldm.modules.attention
import comfy.model_management
import comfy.sampler_helpers
from comfy.cli_args import PerformanceFeature, args
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ....attention.backends import BACKENDS
from ....attention.backends.base import LibraryError
from ....attention.request import Request, require
from ....runtime.current import current, with_current
from ....runtime.errors import BackendUnavailableError, BadInputError
from ..attention_part import AttentionSettings
from ..editor import notices
from ..hook import OVERRIDE, Attention
from ..model_call import KEY, Options
from ..scope import patches_of
from ..triton_advice import advise_on_triton
from . import early_start

HOST_FUNCTIONS = ("optimized_attention", "optimized_attention_masked")


def take_over() -> None:
    if not early_start.claimed:
        return
    early_start.claimed = False  # A second copy of the pack shares this module, and must not patch again.
    early_start.stop_shielding()
    try:
        BACKENDS["sage"].library()
        args.use_sage_attention = True  # The host has made its choice; other packs may still ask.
        notices.say_once("--use-sage-attention now uses the fastest kernel on your GPU, and checks it.", logging.INFO)
    except LibraryError as error:
        reason = str(error).rpartition("; ")[0]
        notices.say_once(f"{reason}, so --use-sage-attention uses SagePatch's own kernels where they run.")
    _patch_every_run(AttentionSettings(_request()))
    _reach_calls_without_options()
    early_start.in_effect = True


def _request() -> Request:
    """The setting is `backend` or `backend,precision`."""
    words = [word.strip() for word in os.environ.get(early_start.SETTING, "").split(",")]
    request = Request(*filter(None, words[:2]))
    try:
        require(request, comfy.model_management.get_torch_device())
    except (BadInputError, BackendUnavailableError) as error:
        notices.say_once(f"{early_start.SETTING} is ignored. {error}")
        return Request()
    return request


def _patch_every_run(settings: AttentionSettings) -> None:
    prepare = comfy.sampler_helpers.prepare_model_patcher

    @functools.wraps(prepare)
    def prepare_with_sagepatch(
        model: ModelPatcher, conds: Any, model_options: Options, *rest: Any, **named: Any
    ) -> Any:
        prepared = prepare(model, conds, model_options, *rest, **named)
        with notices.optional("--use-sage-attention"):
            options, patches = model_options["transformer_options"], patches_of(model)
            if patches.attention is None:
                advise_on_triton(settings.request, model.load_device, model.model.get_dtype_inference())
                patches = replace(patches, attention=settings)
            if PerformanceFeature.Fp16Accumulation in args.fast and not patches.compile:
                patches = replace(patches, guard=patches.guard or "auto")
            _keep_control_patches_exact(options)
            options["wrappers"].setdefault(WrappersMP.OUTER_SAMPLE, {})[KEY] = [patches]
        return prepared

    comfy.sampler_helpers.prepare_model_patcher = prepare_with_sagepatch


class _OutsideTheModel:
    """A ControlNet that runs as a patch. Its attention calls have no options, and must not pass for the model's."""

    def __init__(self, patch: Any) -> None:
        self._patch = patch

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        with with_current(override=None):
            return self._patch(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_patch"), name)

    def to(self, *arguments: Any) -> "_OutsideTheModel":
        return _OutsideTheModel(self._patch.to(*arguments)) if hasattr(self._patch, "to") else self


def _keep_control_patches_exact(options: Options) -> None:
    """The options are this run's own copy."""
    if patches := options.get("patches"):
        options["patches"] = {place: list(map(_outside_if_control, in_place)) for place, in_place in patches.items()}


def _outside_if_control(patch: Any) -> Any:
    """SUPIR registers methods, one of them in a pair with a class of layer."""
    if type(patch) is tuple:
        return tuple(map(_outside_if_control, patch))
    return _OutsideTheModel(patch) if hasattr(getattr(patch, "__self__", patch), "model_patch") else patch


def _reach_calls_without_options() -> None:
    """Some models pass no options, so the host never looks for an override. They imported its function by name."""
    for name in HOST_FUNCTIONS:
        original = getattr(comfy.ldm.modules.attention, name)
        replacement = _with_running_override(original)
        for module in list(sys.modules.values()):
            if (namespace := getattr(module, "__dict__", {})).get(name) is original:
                namespace[name] = replacement


def _with_running_override(original: Attention) -> Attention:
    @functools.wraps(original)
    def attention(*arguments: Any, **named: Any) -> Tensor:
        options = named.get("transformer_options") or {}
        # Outside a model call nothing is running: VAEs, text encoders and ControlNets stay exact.
        if OVERRIDE not in options and current.override is not None:
            named["transformer_options"] = {**options, OVERRIDE: current.override}
        return original(*arguments, **named)

    return attention
