"""Stands in for a CUDA graph on a CPU: it repeats a call's operations on the same memory, without its Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sagepatch.runtime.tensors import tensors_in

OURS_DECOMPOSED = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.namespace == "sagepatch":
            with self:
                return operation.redispatch(OURS_DECOMPOSED, *args, **kwargs)
        if operation in (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default):
            raise RuntimeError("called a synchronizing CUDA operation")
        result = operation(*args, **kwargs)
        self.operations.append((operation, args, kwargs, result))
        return result


class RecordedGraph:
    def __init__(self, device):
        self.operations, self.replays = None, 0

    def capture(self, work):
        with Recorder() as recorder:
            work()
        self.operations = recorder.operations

    def replay(self):
        self.replays += 1
        for operation, args, kwargs, result in self.operations:
            for kept, new in zip(tensors_in(result), tensors_in(operation(*args, **kwargs)), strict=True):
                if kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)

    def release(self):
        self.operations = None
