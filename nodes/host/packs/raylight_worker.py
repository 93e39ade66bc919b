"""What Sage Attention Patch (Raylight) does inside each worker."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator

from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ....attention.engines import xfuser
from ....attention.request import Request
from ....attention.run import ModelCall, Run
from ....attention.selection import try_out
from ....runtime.errors import BadInputError
from .. import allocation_recorder
from ..editor import notices
from ..hook import Overrides
from ..scope import ModelArguments, Scope, patched_clone

KEY = "sagepatch.attention"


def patch(model: ModelPatcher | None, settings: tuple[str, ...] | None, xfuser_kernel: str | bool) -> ModelPatcher:
    """Without settings it takes the patch out. `xfuser_kernel` is False where Raylight splits no sequence."""
    if model is None:
        raise BadInputError("Raylight's workers hold no model. Put this node after Raylight's model loader.")
    if settings is None:
        clone = model.clone()
        for kind in (WrappersMP.OUTER_SAMPLE, WrappersMP.APPLY_MODEL):
            clone.remove_wrappers_with_key(kind, KEY)
        return clone
    request = Request(*settings)
    if isinstance(xfuser_kernel, str):
        xfuser.check(xfuser_kernel)
    try_out(request, model.load_device, model.model.get_dtype_inference())
    _let_reports_through()
    return patched_clone(model, KEY, functools.partial(WorkerScope, request, bool(xfuser_kernel)))


class WorkerScope(Scope):
    """Each result is looked at at once. Repeating a model call would leave the other ranks waiting in a collective."""

    def __init__(self, request: Request, uses_xfuser: bool) -> None:
        self._request, self._uses_xfuser = request, uses_xfuser
        self._run = Run(irregular=allocation_recorder.paused)
        self._overrides = Overrides()

    @contextlib.contextmanager
    def around_run(self, model: BaseModel) -> Iterator[None]:
        report = self._run.report
        try:
            with xfuser.installed(*self._request[:2]) if self._uses_xfuser else contextlib.nullcontext():
                yield
        except Exception as error:
            self._run.remember_crash(error)
            raise
        if not report.calls:
            report.add_note("This model's attention passes through neither xfuser nor ComfyUI's attention hook.")
        if self._run.exact_was_not_finite:
            report.add_note("Exact attention gives NaN or infinity here too. Check the model's dtype and its inputs.")
        needs_attention = bool(report.redone) or not report.calls or self._run.exact_was_not_finite
        notices.publish("attention", report.as_text(), report.as_data(), needs_attention)

    def around_model_call(self, arguments: ModelArguments, proceed: Callable[[], Tensor]) -> Tensor:
        # For the attention that Raylight does not split.
        self._overrides.install(arguments.options)
        with ModelCall(self._run, self._request).as_current():
            return proceed()


@functools.cache
def _let_reports_through() -> None:
    """Nothing sets up logging in a worker. Ray forwards its output to ComfyUI's console."""
    notices.log.setLevel(logging.INFO)
    notices.log.addHandler(logging.StreamHandler())
    notices.log.propagate = False
