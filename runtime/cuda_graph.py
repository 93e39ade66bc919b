"""Records a call's GPU work as a CUDA graph, under either of torch's allocators.

Under cudaMallocAsync, freeing a tensor on a stream whose capture has been spoilt ends the process. So whatever would
spoil one, such as a wait for the GPU or a compile, is made to raise before it reaches the driver.
"""

import contextlib
import ctypes
import functools
import gc
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .errors import FailedCheck, as_fault
from .held import held_attribute
from .torch_private import private

FAULTS = {  # By torch's words for them.
    "synchronizing": "waits for the GPU in the middle of a step",
    "between CPU and CUDA": "copies from the CPU in the middle of a step",
}

_unreleased: set["CudaGraph"] = set()


class CudaGraph:
    def __init__(self, device: torch.device) -> None:
        self._device, self._graph = device, torch.cuda.CUDAGraph()
        self._clear_workspaces = private("clear_cublas_workspaces")
        _unreleased.add(self)

    def capture(self, work: Callable[[], None]) -> None:
        """`work` has run before, and leaves its result in tensors that exist already."""
        stream, fault = _capture_stream(self._device), None
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of a prototype feature, and of a capture that ends before any launch.
            _make_cublas_workspaces(self._device)
            with _waits_raise(), torch.compiler.set_stance("fail_on_recompile"), _inductor_given_addresses():
                self._graph.capture_begin(capture_error_mode="relaxed")
                try:
                    work()
                except Exception as error:  # Its traceback holds tensors, which must be freed inside the capture.
                    fault = next((FAULTS[words] for words in FAULTS if words in str(error)), as_fault(error))
                except BaseException:
                    self._end_early()
                    raise
                if fault:
                    self._end_early()
                    raise FailedCheck(fault)
                self._graph.capture_end()

    def replay(self) -> None:
        self._graph.replay()

    def release(self) -> None:
        """The driver would keep a graph's memory for later graphs, out of the reach of the VAE or another model."""
        torch.cuda.synchronize(self._device)
        self._graph.reset()
        _unreleased.discard(self)
        if not _unreleased:  # All graphs share the workspaces of the capture stream: 33 MB on Hopper.
            self._clear_workspaces()
        ctypes.CDLL("nvcuda" if sys.platform == "win32" else "libcuda.so.1").cuDeviceGraphMemTrim(self._device.index)

    def _end_early(self) -> None:
        """A tensor from the capture that is still alive can be freed only once a launch has allocated it."""
        self._graph.capture_end()
        self._graph.replay()
        torch.cuda.current_stream(self._device).record_event().synchronize()  # The one wait that does not raise here.


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _make_cublas_workspaces(device: torch.device) -> None:
    """torch keeps them for each stream, so they must not belong to a graph."""
    x = torch.ones(16, 16, dtype=torch.float16, device=device)
    torch.nn.functional.linear(x @ x, x, x[0])


@contextlib.contextmanager
def _waits_raise() -> Iterator[None]:
    """torch's debug mode misses a wait for the whole device, and a collected object may wait as it is freed."""

    def refuse(device: object = None) -> None:
        raise RuntimeError("synchronizing during a capture")

    earlier, was_collecting = torch.cuda.get_sync_debug_mode(), gc.isenabled()
    torch.cuda.set_sync_debug_mode("error")
    gc.disable()
    try:
        with held_attribute(torch.cuda, "synchronize").held_at(refuse):
            yield
    finally:
        if was_collecting:
            gc.enable()
        torch.cuda.set_sync_debug_mode(earlier)


def _inductor_given_addresses() -> contextlib.AbstractContextManager[None]:
    """Given a tensor, a Triton launcher asks the driver about its memory, which cudaMallocAsync has yet to map."""
    kernel_class = private("InductorKernel")
    run = kernel_class.run

    def with_addresses(kernel: Any, *arguments: Any, **options: Any) -> Any:
        return run(kernel, *(x.data_ptr() if isinstance(x, Tensor) and x.is_cuda else x for x in arguments), **options)

    return held_attribute(kernel_class, "run").held_at(with_addresses)
