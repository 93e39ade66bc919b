"""Checks one graph against its own uncompiled operations, for code that must not run twice."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from .comparison import mismatch

Graph = Callable[..., Any]


def checked_once(
    compiled: Graph,
    traced: Graph,
    rehearsal: Callable[[], AbstractContextManager[object]],
    on_mismatch: Callable[[str], None],
) -> Graph:
    """Dynamo writes Python state outside the graph, so a patch that keeps some sees a single call."""
    chosen: Graph | None = None

    def run(*inputs: Any) -> Any:
        nonlocal chosen
        if chosen is not None:
            return chosen(*inputs)
        before, rehearsed = _copies(inputs), rehearsal()
        outputs = compiled(*inputs)
        with rehearsed:
            difference = mismatch(outputs, traced(*_copies(before)))
        if difference is None:
            chosen = compiled
            return outputs
        chosen = traced
        on_mismatch(difference)
        for given, original in zip(inputs, before, strict=True):
            if given is not original and not torch.equal(given, original):
                given.copy_(original)
        return traced(*inputs)

    return run


def _copies(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.clone() if isinstance(x, Tensor) and not isinstance(x, nn.Parameter) else x for x in inputs)
