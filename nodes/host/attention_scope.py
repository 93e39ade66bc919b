"""What Sage Attention Patch does around a run and around each model call."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor, nn

from ...attention.request import Request
from ...attention.run import NO_BLOCK, ModelCall, Run, current_model_call
from ...attention.selection import retry_unfinished_plans, try_out
from ...compile_patches.blocks import find_blocks
from ...compile_patches.comparison import copied
from ...compile_patches.forwards import with_replaced_methods
from ...runtime.errors import BadInputError, NonFiniteError
from . import allocation_recorder
from .block_numbers import numbered, parse_blocks
from .editor import notices
from .hook import OVERRIDE, WITHOUT_OTHERS, Override, Overrides, running
from .scope import ModelArguments, Options, Scope, patched_clone
from .triton_advice import advise_on_triton

KEY = "sagepatch.attention"
# What an average call loses unless torch's own kernel serves it. One call in ten is checked, which takes Python about
# 1 ms, and where calls are this short Python hardly stays ahead of the GPU: Flux on an H200.
CHECKING_MS = 0.15


@dataclass(frozen=True)
class AttentionSettings:
    request: Request
    start_percent: float = 0.0
    end_percent: float = 1.0
    exact_blocks: frozenset[int] = frozenset()
    checks: bool = True  # Off only to measure what checking costs.


def patch_attention(
    model: ModelPatcher, request: Request, start_percent: float, end_percent: float, exact_blocks: str
) -> ModelPatcher:
    if not 0 <= start_percent <= end_percent <= 1:
        raise BadInputError(
            f"start_percent is {start_percent:g} and end_percent {end_percent:g}. "
            "Both must be from 0 to 1, and the start no later than the end."
        )
    blocks = parse_blocks(exact_blocks, len(find_blocks(model.model.diffusion_model)))
    advise_on_triton(request, model.load_device, model.model.get_dtype_inference())
    try_out(request, model.load_device, model.model.get_dtype_inference())
    return with_attention(model, AttentionSettings(request, start_percent, end_percent, blocks))


def with_attention(model: ModelPatcher, settings: AttentionSettings) -> ModelPatcher:
    clone = patched_clone(model, KEY, functools.partial(AttentionScope, settings, Overrides()))
    options = clone.model_options.setdefault("transformer_options", {})
    options[OVERRIDE] = Override(settings.request, options.get(OVERRIDE))
    return clone


class AttentionScope(Scope):
    def __init__(self, settings: AttentionSettings, overrides: Overrides | None = None) -> None:
        self._settings = settings
        self._run = Run(settings.checks, allocation_recorder.paused, CHECKING_MS)
        self._hooks: contextlib.ExitStack | None = None
        self._takes_image_keys: dict[nn.Module, bool] = {}  # For each model met so far.
        self._overrides = overrides or Overrides()
        self._model_calls = 0
        self._training = False
        self._step, self._sigmas = 0, None

    @contextlib.contextmanager
    def around_run(self, model: BaseModel) -> Iterator[None]:
        retry_unfinished_plans()
        try:
            with contextlib.ExitStack() as self._hooks:
                yield
            if not self._run.report.calls:
                self._run.report.add_note(self._why_no_calls())
        except BaseException as error:
            self._run.remember_crash(error)
            with contextlib.suppress(RuntimeError):  # A GPU that has crashed.
                self._run.finish()  # A cancelled run, too, reports what was redone.
            raise
        finally:
            self._overrides.end_run()
            if self._model_calls and (self._run.report.calls or self._run.report.notes):
                self._publish()

    def around_model_call(self, arguments: ModelArguments, proceed: Callable[[], Tensor]) -> Tensor:
        self._model_calls += 1
        self._training |= torch.is_grad_enabled()
        self._meet(arguments.model.diffusion_model)
        self._install(arguments.options)
        request = self._settings.request if self._in_range(arguments) else self._settings.request.as_exact()
        if (sigmas := arguments.options.get("sigmas")) is not self._sigmas:  # Reading them would wait for the GPU.
            self._step, self._sigmas = self._step + 1, sigmas
        call = ModelCall(self._run, request, self._settings.exact_blocks, self._image_keys(arguments), self._step)
        call.repeatable = not _stores_keys(arguments.options)
        call.may_hold_a_cache = functools.cache(functools.partial(_is_patched_inside, arguments))
        with call.as_current():
            outer, running.override = running.override, WITHOUT_OTHERS
            try:
                output = call.guarded(proceed)
            finally:
                running.override, running.traced_block = outer, NO_BLOCK
        # A model that repairs its own NaN goes on as it would without us.
        if self._run.exact_was_not_finite and not output.isfinite().all():
            raise NonFiniteError(_dtype_failure(arguments.model))
        return output

    def after_last_step(self, model: BaseModel, samples: Tensor) -> None:
        self._run.finish()
        if self._run.exact_was_not_finite:
            if isinstance(samples, Tensor) and not samples.isfinite().all():
                raise NonFiniteError(_dtype_failure(model))
            self._run.report.add_note(_dtype_failure(model))

    def _meet(self, model: nn.Module) -> None:
        if model not in self._takes_image_keys:
            self._takes_image_keys[model] = any(hasattr(module, "k_img") for module in model.modules())
            if self._hooks is not None:
                self._hooks.enter_context(numbered(find_blocks(model)))

    def _install(self, options: Options) -> None:
        self._overrides.install(options)
        # Last, so inside every step cache: a cache must never store a result that is about to be redone.
        wrappers = options.get("wrappers", {})
        inner = {**wrappers.get(WrappersMP.DIFFUSION_MODEL, {}), KEY: [_guard_inside_caches]}
        options["wrappers"] = {**wrappers, WrappersMP.DIFFUSION_MODEL: inner}

    def _in_range(self, arguments: ModelArguments) -> bool:
        start, end = self._settings.start_percent, self._settings.end_percent
        if (start, end) == (0, 1):
            return True
        to_sigma = arguments.model.model_sampling.percent_to_sigma
        return to_sigma(end) <= arguments.sigma.max().item() <= to_sigma(start)

    def _image_keys(self, arguments: ModelArguments) -> frozenset[int]:
        """Wan I2V's image cross-attention gives NaN when quantised, and ComfyUI 0.30 does not mark it."""
        image = arguments.conditions.get("clip_fea")
        if image is None or not self._takes_image_keys[arguments.model.diffusion_model]:
            return frozenset()
        return frozenset({image.shape[-2]})

    def _why_no_calls(self) -> str:
        if self._training:
            return "Training needs gradients, so ComfyUI's own attention ran. No action is needed."
        if self._overrides.met_another:
            return "Another node's attention override took every call. Bypass that node to use SagePatch."
        return (
            "This model does not use ComfyUI's attention hook. Start ComfyUI with --use-sage-attention, "
            "which reaches most such models."
        )

    def _publish(self) -> None:
        report = self._run.report
        needs_attention = bool(report.redone) or not report.calls or self._run.exact_was_not_finite
        notices.publish("attention", report.as_text(), report.as_data(), needs_attention)


def _stores_keys(options: Options) -> bool:
    """A repeat would read the damaged ones. Causal Wan stores at each call, and Flux KV Cache while it is empty."""
    patches = (options.get("patches") or {}).get("attn1_patch", ())
    caches = (getattr(patch, "cache", None) for patch in patches)
    return "ar_state" in options or any(isinstance(cache, dict) and not cache for cache in caches)


def _is_patched_inside(arguments: ModelArguments) -> bool:
    patches = (arguments.options.get(kind) or {} for kind in ("patches", "patches_replace"))
    return any(any(each.values()) for each in patches) or bool(with_replaced_methods(arguments.model.diffusion_model))


def _guard_inside_caches(executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or (call := current_model_call()) is None:
        return executor(*args, **kwargs)
    return call.guarded(lambda: executor(*copied(args), **{name: copied(value) for name, value in kwargs.items()}))


def _dtype_failure(model: BaseModel) -> str:
    dtype = model.get_dtype_inference()
    cure = "Check the model file, LoRAs and conditioning."
    if dtype == torch.float16:
        cure = "Start ComfyUI without --fast or --fp16-unet, or set bf16 with the ModelComputeDtype node."
    return (
        f"Exact attention gives NaN or infinity here too: the model's dtype ({str(dtype).removeprefix('torch.')}) "
        f"or its inputs failed, not attention. {cure}"
    )
