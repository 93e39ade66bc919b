"""--use-sage-attention: gives every diffusion model our attention, with no node in the workflow."""

import functools
import logging
import os
from dataclasses import replace
from typing import Any

import comfy.model_management
import comfy.sampler_helpers
from comfy.cli_args import PerformanceFeature, args
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ....attention.backends import BACKENDS
from ....attention.backends.base import LibraryError
from ....attention.request import Request, require
from ....runtime.errors import BackendUnavailableError, BadInputError
from ..attention_part import AttentionSettings
from ..editor import notices
from ..model_call import KEY, Options
from ..scope import patches_of
from ..triton_advice import advise_on_triton
from . import early_start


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
    _patch_every_run(AttentionSettings(_request(), by_flag=True))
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
            options["wrappers"].setdefault(WrappersMP.OUTER_SAMPLE, {})[KEY] = [patches]
        return prepared

    comfy.sampler_helpers.prepare_model_patcher = prepare_with_sagepatch
