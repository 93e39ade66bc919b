"""Words on the device in which kernels note their findings. Python reads them later, while the GPU has other work."""

import torch
from torch import Tensor


class Ledger:
    def __init__(self, device: torch.device, *shape: int) -> None:
        self.words = torch.zeros(shape, dtype=torch.int32, device=device)
        self._on_host = torch.zeros(shape, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self._arrived = torch.cuda.Event() if device.type == "cuda" else None

    def send(self) -> None:
        """Queues a copy to the host, behind the work so far."""
        self._on_host.copy_(self.words, non_blocking=self._arrived is not None)
        if self._arrived is not None:
            self._arrived.record(torch.cuda.current_stream(self.words.device))

    def read(self) -> Tensor:
        """The words as they were last sent. It waits for that copy, and for nothing that was queued later."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._on_host
