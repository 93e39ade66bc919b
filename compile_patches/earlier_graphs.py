"""Finds graphs that another compile node built for a model without precision-cast emulation.

Dynamo keeps graphs on the code object and does not guard them by Inductor's settings, so it would reuse them.
"""

import inspect
from types import CodeType

import torch
from torch import nn

_seen: dict[int, CodeType] = {}  # By identity: equal code may run different kernels.


def _graphs(model: nn.Module) -> dict[int, CodeType]:
    """Dynamo's rewritten code for each method of each kind of module in the model."""
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list

    classes = {base for kind in {type(module) for module in model.modules()} for base in kind.__mro__}
    methods = [inspect.unwrap(m) for kind in classes for m in vars(kind).values() if inspect.isfunction(m)]
    entries = [entry for method in methods for entry in _debug_get_cache_entry_list(method.__code__)]
    return {id(entry.code): entry.code for entry in entries}


def drop_unsafe_graphs(model: nn.Module) -> bool:
    """Call before sampling. True if there were any: all graphs are then built again on their next use."""
    if _graphs(model).keys() <= _seen.keys():
        return False
    torch.compiler.reset()
    _seen.clear()
    return True


def mark_graphs_safe(model: nn.Module) -> None:
    """Call after sampling under emulation."""
    _seen.update(_graphs(model))
