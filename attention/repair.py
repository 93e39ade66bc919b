"""Has the GPU itself redo a call that fails its checks, so that Python never waits for a verdict."""

import functools
import math
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.errors import is_gpu_fault
from . import admission, crashes
from .backends import BACKENDS, NATIVE
from .backends.base import HALF_DTYPES, Backend, Candidate, interpreted, nvidia_generation, on_device_of
from .call import Call
from .kernels.reference import reference_attention, worst_head_error
from .precision import Precision

LARGEST_HEAD_DIM = 128  # A wider tile does not fit a GeForce card's shared memory.
_passed_trial: dict[tuple[object, ...], bool] = {}


class _RedoKernel(Backend):
    """Serves no call. It is the name under which a crash in the trial is remembered."""

    name = "redo"
    strikes = BACKENDS["triton_int8"].strikes

    def build(self) -> str:
        return BACKENDS["triton_int8"].build()


REDO_KERNEL = _RedoKernel()


class Verdict(NamedTuple):
    was_finite: bool
    error: float | None  # None if no rows were compared.
    beyond_repair: bool  # Exact attention was not finite either.


class Repairer:
    """For one layer with one kernel. After a failure it redoes every call, so it is then replaced."""

    def __init__(self, device: torch.device, bound: float) -> None:
        self.bound = bound
        self._words = torch.zeros(3, dtype=torch.int32, device=device)
        self.alarm, self._beyond_repair, error_bits = self._words.split(1)
        self._error = error_bits.view(torch.float32)
        self._on_host = torch.zeros(3, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self._copied = torch.cuda.Event() if device.type == "cuda" else None
        self._unread = self._compared = False

    def set_error(self, error: Tensor) -> None:
        self._error.copy_(error)
        self._compared = True

    def redo_if_failed(self, out: Tensor, call: Call) -> None:
        """Queued behind whatever sets the alarm and the error."""
        with on_device_of(out):
            _kernel().redo_if_failed(call, out, self.alarm, self._error, self.bound, self._beyond_repair)
            self._on_host.copy_(self._words, non_blocking=True)
            if self._copied is not None:
                self._copied.record()
        self._unread = True

    def unread_verdict(self) -> Verdict | None:
        """By the layer's next call it is a model call old, so the GPU has work queued while this waits."""
        if not self._unread:
            return None
        # A capture forbids waiting, and torch has waited for the GPU before it.
        if self._copied is not None and not torch.cuda.is_current_stream_capturing():
            self._copied.synchronize()
        alarm, beyond_repair, _ = self._on_host.tolist()
        error = self._on_host.view(torch.float32)[2].item() if self._compared else None
        return Verdict(not alarm, error, bool(beyond_repair))

    def take_verdict(self) -> Verdict | None:
        verdict = self.unread_verdict()
        self._unread = self._compared = False
        return verdict


def may_take(call: Call) -> bool:
    plain = call.mask is None and not call.causal and not call.wants_lse and call.v.shape[3] == call.head_dim
    fits = call.head_dim <= LARGEST_HEAD_DIM and call.q.dtype in HALF_DTYPES
    return plain and fits and _passed_trial.get(_trial_key(call), True)


def is_untried(call: Call) -> bool:
    return _trial_key(call) not in _passed_trial


def new_repairer(call: Call, bound: float) -> Repairer | None:
    """For a call that it may take. The kernel is tried once in a process."""
    key = _trial_key(call)
    try:
        if key not in _passed_trial:
            _passed_trial[key] = _is_admitted(call)
        return Repairer(call.device, bound) if _passed_trial[key] else None
    except Exception as error:  # No Triton, one that cannot compile, or no pinned memory.
        give_up_after(error, call)
        return None


def give_up_after(error: Exception, call: Call) -> None:
    """From now on Python checks such calls."""
    if is_gpu_fault(error):
        raise error
    _passed_trial[_trial_key(call)] = False


def _is_admitted(like: Call) -> bool:
    runs_triton = nvidia_generation(like.device) >= 80 or interpreted(like.device)
    if not runs_triton or crashes.earlier_crash(REDO_KERNEL, like.device):
        return False
    with crashes.watched(REDO_KERNEL, like.device):
        return _passes_trial(like)


def _trial_key(call: Call) -> tuple[object, ...]:
    return call.device, call.q.dtype, call.head_dim


def _passes_trial(like: Call) -> bool:
    """It must leave a good result alone, redo one that is too far off, and tell of both."""
    call = admission.awkward_call(Candidate(NATIVE, "default"), like, *admission.AWKWARD_LENGTHS[0])
    exact, _ = reference_attention(call.q.cpu(), call.k.cpu(), call.v.cpu(), scale=call.scale)
    bound = Precision.exact.bound(call.q.dtype)
    for error in (0.0, math.inf):
        repairer, out = Repairer(call.device, bound), torch.zeros_like(call.q)
        repairer.set_error(torch.tensor(error, device=call.device))
        repairer.redo_if_failed(out, call)
        right = worst_head_error(out.cpu(), exact) <= bound if error else not out.any()
        if not right or repairer.take_verdict() != Verdict(True, error, False):
            return False
    return True


@functools.cache
def _kernel() -> ModuleType:
    from .kernels import exact

    return exact
