"""Compares a sample of an output's rows with exact attention on the same activations."""

import torch
from torch import Tensor

from .call import Call, Result
from .handover import run_candidate
from .kernels.reference import worst_head_error_on_device
from .request import Request
from .selection import reference_for

ROWS, LAST_ROWS = 64, 8


def sampled_rows(queries: int, phase: int, device: torch.device) -> Tensor:
    """An even spread that moves with the phase, and the last rows, where ragged tiles and wrapped offsets show.

    They are made on the device, since a CUDA graph would not keep a copy from the host.
    """
    rows = torch.arange(max(queries - ROWS, 0), queries, device=device)
    if queries > ROWS:
        span, count = queries - LAST_ROWS, ROWS - LAST_ROWS
        first = phase * 37 % span * count
        rows[:count] = torch.arange(first, first + count * span, span, device=device) // count % span
    return rows


class Sample:
    """Exact attention for some rows of a call."""

    def __init__(self, call: Call, phase: int) -> None:
        self.rows = sampled_rows(call.queries, phase, call.device)
        sample = call.query_rows(self.rows)
        sample.wants_lse = call.wants_lse
        self._exact, self._exact_lse = run_candidate(reference_for(sample), sample, Request())

    def error_of(self, result: Result) -> Tensor:
        """An error in the LSE counts too: it is the relative error of this result's weight when a ring merges it."""
        out, lse = result
        error = worst_head_error_on_device(out[:, self.rows], self._exact)
        if lse is None or self._exact_lse is None:
            return error
        lse = lse[:, :, self.rows]
        off = torch.where(lse == self._exact_lse, 0, lse - self._exact_lse)  # Both can be minus infinity.
        return error.maximum(off.square().mean(2).sqrt().nan_to_num(torch.inf, torch.inf).max())
