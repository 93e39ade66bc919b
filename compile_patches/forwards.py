"""Gives modules another `forward` for a while."""

import contextlib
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
