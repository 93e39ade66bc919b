"""What Sage Attention Patch (Raylight) does inside each worker."""

import contextlib
import functools
import logging
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor

from ....attention.engines import xfuser
from ....attention.request import Request
from ....attention.run import Run
from ....attention.selection import try_out
from ....runtime.errors import BadInputError
from ..allocation_recorder import recorder_known
from ..default_attention import DefaultAttention
from ..editor import notices
from ..model_call import add_innermost, options_in

KEY = "sagepatch.raylight"
DROPPED_MASK = (
    "Raylight dropped this model's attention mask, as it does without SagePatch, so the picture differs from one "
    "GPU's. Use conditioning without masks or padding, or set its ulysses_degree and ring_degree to 0."
)


def patch(model: ModelPatcher | None, settings: tuple[str, ...] | None, xfuser_kernel: str | bool) -> ModelPatcher:
    """Without settings it takes the patch out. `xfuser_kernel` is False where Raylight splits no sequence."""
    if model is None:
        raise BadInputError("Raylight's workers hold no model. Put this node after Raylight's model loader.")
    clone = model.clone()
    clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    if settings is not None:
        request = Request(*settings)
        if isinstance(xfuser_kernel, str):
            xfuser.check(xfuser_kernel)
        try_out(request, model.load_device, model.model.get_dtype_inference())
        _let_reports_through()
        sample = functools.partial(_sample, request, bool(xfuser_kernel))
        clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, sample)
    return clone


def _sample(request: Request, uses_xfuser: bool, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Any:
    """There is no supervisor: repeating a model call would leave the other ranks waiting in a collective."""
    run, default, was_masked = Run(), DefaultAttention(), False
    run.request, report = request, run.report

    def apply_model(executor: WrapperExecutor, *args: Any, **conditions: Any) -> Tensor:
        nonlocal was_masked
        if not was_masked and isinstance(mask := conditions.get("attention_mask"), Tensor):
            was_masked = bool(mask.amin() != mask.amax())
        # ComfyUI's default serves the attention that Raylight does not split.
        with recorder_known(), default.replaced(options_in(args, conditions)), run.model_call():
            return executor(*args, **conditions)

    add_innermost(executor.class_obj.model_options["transformer_options"], WrappersMP.APPLY_MODEL, apply_model)
    try:
        with xfuser.installed(*request[:2]) if uses_xfuser else contextlib.nullcontext():
            samples = executor(*args, **kwargs)
    except Exception as error:
        run.remember_crash(error)
        raise
    warnings = {
        "This model's attention passes through neither xfuser nor ComfyUI's own attention.": not report.calls,
        "Exact attention gives NaN or infinity here too. Check the model's dtype and its inputs.": (
            run.exact_was_not_finite
        ),
        DROPPED_MASK: uses_xfuser and was_masked and not any("mask" in shape for _, shape in report.calls),
    }
    report.notes += [warning for warning, holds in warnings.items() if holds]
    notices.publish("attention", report.as_text(), report.as_data(), bool(report.redone) or any(warnings.values()))
    return samples


@functools.cache
def _let_reports_through() -> None:
    """Nothing sets up logging in a worker. Ray forwards its output to ComfyUI's console."""
    notices.log.setLevel(logging.INFO)
    notices.log.addHandler(logging.StreamHandler())
    notices.log.propagate = False
