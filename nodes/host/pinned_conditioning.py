"""The host uploads the conditioning at every model call. From ordinary memory that waits for the GPU to go idle."""

from typing import Any

import comfy.model_management
from torch import Tensor

# The driver queues a smaller copy without waiting, and torch never gives pinned memory back.
FEWEST_BYTES, MOST_BYTES = 2**16, 2**26


def pinned(condition: Any) -> Any:
    """The same values, still on the CPU, so that other nodes find them where they expect."""
    if type(condition) is list:
        return [pinned(part) for part in condition]
    if type(condition) is not Tensor or not condition.is_cpu or not FEWEST_BYTES < condition.nbytes <= MOST_BYTES:
        return condition
    try:
        return condition.pin_memory()
    except RuntimeError:  # The system's share for pinned memory is used up.
        return condition


def host_pins_memory() -> bool:
    """Not with --disable-pinned-memory."""
    return getattr(comfy.model_management, "MAX_PINNED_MEMORY", 0) > 0
