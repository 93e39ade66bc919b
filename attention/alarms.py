"""A flag for each layer, on the device, that non-finite attention output sets without a host sync."""

from collections.abc import Callable

import torch
from torch import Tensor

from .backends.base import nvidia_generation, on_device_of

SLOTS = 1024
Scan = Callable[[Tensor, Tensor], None]
_scans: dict[torch.device, Scan | None] = {}


class Alarms:
    def __init__(self, device: torch.device) -> None:
        self._flags = torch.zeros(SLOTS, dtype=torch.int32, device=device)
        self._slots = self._flags.split(1)
        self._reader = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._written = torch.cuda.Event() if device.type == "cuda" else None
        self.wait_for_work_so_far()

    def slot(self, layer_number: int) -> Tensor:
        return self._slots[layer_number % SLOTS]

    def wait_for_work_so_far(self) -> None:
        """Makes the next read wait for what is queued now, and for nothing later.

        The rest of the model then keeps the GPU busy while the host reads the flags and starts the next step.
        """
        if self._written is not None:
            self._written.record(torch.cuda.current_stream(self._flags.device))

    def any_set(self) -> bool:
        if self._reader is None or self._written is None:
            return bool(self._flags.any())
        self._reader.wait_event(self._written)
        with torch.cuda.stream(self._reader):
            flags = self._flags.cpu()
        return bool(flags.any())

    def clear(self) -> None:
        self._flags.zero_()
        self.wait_for_work_so_far()


def watch(out: Tensor, alarm: Tensor) -> None:
    """Sets the flag if the dense tensor `out` holds NaN or infinity."""
    device = out.device
    if device not in _scans:
        _scans[device] = _triton_scan(device)
    if (scan := _scans[device]) is not None and out.dtype != torch.float64:
        try:
            with on_device_of(out):
                scan(out, alarm)
            return
        except Exception:  # A Triton that cannot compile.
            _scans[device] = None
    alarm |= ~torch.linalg.vector_norm(out, torch.inf).isfinite()


def _triton_scan(device: torch.device) -> Scan | None:
    if nvidia_generation(device) < 80:
        return None
    try:
        from .kernels.finite import flag_non_finite
    except Exception:  # A broken install can raise anything.
        return None
    return flag_non_finite
