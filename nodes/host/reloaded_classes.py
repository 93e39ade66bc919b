"""ComfyUI defines the layer classes of a quantised checkpoint anew at each load, and Dynamo guards on a class.

So during a model call a layer has the first class that this process saw with the very same code.
"""

import contextlib
import inspect
from collections.abc import Iterator

from torch import nn

_first: dict[object, type] = {}


def _first_of_its_code(cls: type) -> type:
    """Such classes differ only in what they read while a checkpoint loads."""
    if cls.__module__ != "comfy.ops" or "<locals>" not in cls.__qualname__:
        return cls
    methods = [(name, x) for name, x in vars(cls).items() if callable(x)]
    if not all(inspect.isfunction(x) and x.__globals__.get("__name__") == cls.__module__ for _, x in methods):
        return cls
    first = _first.setdefault((cls.__qualname__, cls.__bases__, *((name, x.__code__) for name, x in methods)), cls)
    # A pack may have patched the first since.
    codes = [(name, getattr(x, "__code__", None)) for name, x in vars(first).items() if callable(x)]
    return first if codes == [(name, x.__code__) for name, x in methods] else cls


class SharedClasses:
    def __init__(self, network: nn.Module) -> None:
        self._layers: dict[type, list[nn.Module]] = {}
        for module in network.modules():
            self._layers.setdefault(type(module), []).append(module)
        self._layers = {cls: each for cls, each in self._layers.items() if _first_of_its_code(cls) is not cls}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        changes = [
            (layer, own, first)
            for own, layers in self._layers.items()
            if (first := _first_of_its_code(own)) is not own
            for layer in layers
            if type(layer) is own
        ]
        try:
            for layer, _, first in changes:
                object.__setattr__(layer, "__class__", first)
            yield
        finally:
            for layer, own, first in changes:
                if type(layer) is first:
                    object.__setattr__(layer, "__class__", own)
