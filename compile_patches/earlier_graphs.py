"""Finds graphs that another compile node built for a model without precision-cast emulation.

Dynamo keeps graphs on the code object and does not guard them by Inductor's settings, so it would reuse them.
"""

import contextlib
import inspect
from collections.abc import Iterator
from types import CodeType

import torch
from torch import nn

from ..runtime.torch_private import private

_safe: dict[int, CodeType] = {}  # By identity: equal code may run different kernels.


def _graphs(model: nn.Module) -> dict[int, CodeType]:
    """Dynamo's rewritten code for each method of each kind of module in the model."""
    entries_of = private("cache_entries")
    classes = {base for kind in {type(module) for module in model.modules()} for base in kind.__mro__}
    methods = [inspect.unwrap(m) for kind in classes for m in vars(kind).values() if inspect.isfunction(m)]
    entries = [entry for method in methods for entry in entries_of(method.__code__)]
    return {id(entry.code): entry.code for entry in entries}


def drop_unsafe_graphs(model: nn.Module) -> bool:
    """Call before sampling. True if there were any: all graphs are then built again on their next use."""
    if _graphs(model).keys() <= _safe.keys():
        return False
    torch.compiler.reset()
    _safe.clear()
    return True


@contextlib.contextmanager
def new_graphs_are_safe(model: nn.Module) -> Iterator[None]:
    """Surrounds sampling under emulation, in any dtype."""
    earlier = _graphs(model)
    try:
        yield
    finally:
        _safe.update({key: code for key, code in _graphs(model).items() if key not in earlier})
