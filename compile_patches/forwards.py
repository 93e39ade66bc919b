"""Gives modules another `forward` for a while, and finds those that others gave one."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

Forward = Callable[..., Any]


class SwappedForwards:
    def __init__(self, forwards: Iterable[tuple[nn.Module, Forward]]) -> None:
        self._swaps = [(vars(module), forward) for module, forward in forwards]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        earlier = [attributes.get("forward") for attributes, _ in self._swaps]
        try:
            for attributes, forward in self._swaps:
                attributes["forward"] = forward
            yield
        finally:
            for (attributes, _), own in zip(self._swaps, earlier, strict=True):
                if own is None:
                    attributes.pop("forward", None)
                else:
                    attributes["forward"] = own


def with_replaced_methods(module: nn.Module) -> set[nn.Module]:
    """Those that have one, and those around them. Single layers do not count: they see a tensor and nothing else."""
    inner = [with_replaced_methods(child) for child in module.children()]
    found: set[nn.Module] = set().union(*inner)
    return found | {module} if found or (inner and _has_replaced_method(module)) else found


def _has_replaced_method(module: nn.Module) -> bool:
    """A patch that was taken off may leave the class's own method behind, bound to the module."""
    return any(
        inspect.isfunction(own := getattr(type(module), name, None)) and getattr(value, "__func__", None) is not own
        for name, value in vars(module).items()
        if callable(value)
    )
