"""The host uploads the conditioning at every model call. From ordinary memory that waits for the GPU to go idle."""

import ctypes
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

# The driver queues a smaller copy without waiting, and torch never gives pinned memory back.
FEWEST_BYTES, MOST_BYTES = 2**16, 2**26


def pinned(condition: Any) -> Any:
    """The same values, still on the CPU, so that other nodes find them where they expect."""
    if type(condition) is list:
        return [pinned(part) for part in condition]
    if not _needs_pinning(condition):
        return condition
    try:
        copy = torch.empty_like(condition, pin_memory=True)
    except RuntimeError:  # The system's share for pinned memory is used up.
        return condition
    # torch's own copy would wake its thread pool at every step, which then spins on every core.
    ctypes.memmove(copy.data_ptr(), condition.data_ptr(), condition.nbytes)
    return copy


def host_pins_memory() -> bool:
    """Not with --disable-pinned-memory."""
    return getattr(comfy.model_management, "MAX_PINNED_MEMORY", 0) > 0


def _needs_pinning(x: Any) -> bool:
    if type(x) is not Tensor or not x.is_cpu or x.requires_grad:
        return False
    bytes_are_values = x.is_contiguous() and not x.is_conj() and not x.is_neg()
    return bytes_are_values and FEWEST_BYTES < x.nbytes <= MOST_BYTES and not x.is_pinned()
