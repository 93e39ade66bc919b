"""Has the GPU itself redo a call that fails its checks, so that Python never waits for the finding."""

import functools
import math
from collections.abc import Callable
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
WORDS = 4  # In a row: the alarm, whether exact attention was not finite either, the error's bits, and padding.
_passed_trial: dict[tuple[object, ...], bool] = {}


class _RedoKernel(Backend):
    """Serves no call. It is the name under which a crash in the trial is remembered."""

    name = "redo"
    strikes = BACKENDS["triton_int8"].strikes

    def build(self) -> str:
        return BACKENDS["triton_int8"].build()


REDO_KERNEL = _RedoKernel()


class Finding(NamedTuple):
    was_finite: bool
    exact_was_not_finite: bool
    error: float  # The worst so far.


def findings(rows: Tensor) -> list[Finding]:
    """Takes the ledger's rows on the host."""
    errors = rows.view(torch.float32)[:, 2].tolist()
    return [Finding(not row[0], bool(row[1]), error) for row, error in zip(rows.tolist(), errors, strict=True)]


class Row:
    """One site's words in the ledger. After a failure the GPU redoes each of its calls, until they are cleared."""

    def __init__(self, number: int, words: Tensor) -> None:
        self.number, self.clear = number, words.zero_
        self.alarm, self._exact_was_not_finite, error_bits, _ = words.split(1)
        self._error = error_bits.view(torch.float32)

    def add_error(self, error: Tensor) -> None:
        self._error.copy_(self._error.maximum(error))

    def redo_if_failed(self, out: Tensor, call: Call, bound: float, scan: bool) -> None:
        """Queued behind the call. `scan` is for a kernel that does not set the alarm itself."""
        with on_device_of(out):
            if scan:
                _kernels().flag_non_finite(out, self.alarm)
            _kernels().redo_if_failed(call, out, self.alarm, self._error, bound, self._exact_was_not_finite)


def may_take(call: Call) -> bool:
    plain = call.mask is None and not call.causal and not call.wants_lse and call.v.shape[3] == call.head_dim
    fits = call.head_dim <= LARGEST_HEAD_DIM and call.q.dtype in HALF_DTYPES
    return plain and fits and _passed_trial.get(_trial_key(call), True)


def is_untried(call: Call) -> bool:
    return _trial_key(call) not in _passed_trial


def new_row(call: Call, take_row: Callable[[torch.device], tuple[int, Tensor] | None]) -> Row | None:
    """For a call that it may take. The kernel is tried once in a process."""
    key = _trial_key(call)
    try:
        if key not in _passed_trial:
            _passed_trial[key] = _is_admitted(call)
        return Row(*taken) if _passed_trial[key] and (taken := take_row(call.device)) else None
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
    with crashes.watched(REDO_KERNEL, like.device, like.features):
        return _passes_trial(like)


def _trial_key(call: Call) -> tuple[object, ...]:
    return call.device, call.q.dtype, call.head_dim


def _passes_trial(like: Call) -> bool:
    """It must leave a good result alone, redo one that is too far off or not finite, and tell of each."""
    call = admission.awkward_call(Candidate(NATIVE, "default"), like, *admission.AWKWARD_LENGTHS[0])
    exact, _ = reference_attention(call.q.cpu(), call.k.cpu(), call.v.cpu(), scale=call.scale)
    bound = Precision.exact.bound(call.q.dtype)
    for error, value in ((0.0, 0.0), (math.inf, 0.0), (0.0, math.nan)):
        words, out = torch.zeros(1, WORDS, dtype=torch.int32, device=call.device), torch.full_like(call.q, value)
        row = Row(0, words[0])
        row.add_error(torch.tensor(error, device=call.device))
        row.redo_if_failed(out, call, bound, scan=True)
        right = worst_head_error(out.cpu(), exact) <= bound if error or value else not out.any()
        if not right or findings(words.cpu()) != [Finding(not value, False, error)]:
            return False
    return True


@functools.cache
def _kernels() -> ModuleType:
    from .kernels import redo

    return redo
