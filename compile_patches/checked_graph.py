"""Checks one graph against its own uncompiled operations, for code that must not run twice."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from .comparison import mismatch
from .generator_states import GeneratorStates

Graph = Callable[..., Any]


def checked_once(
    compiled: Graph,
    traced: Graph,
    settles: bool,
    rehearsal: Callable[[], AbstractContextManager[object]],
    on_mismatch: Callable[[str], None],
    on_error: Callable[[Exception], None],
) -> Graph:
    """Dynamo writes Python state outside the graph, so a patch that keeps some sees a single call."""
    chosen: Graph | None = None

    def run(*inputs: Any) -> Any:
        nonlocal chosen
        if chosen is not None:
            return chosen(*inputs)
        before, generators = _copies(inputs), GeneratorStates(inputs)
        comparing, replacing = rehearsal(), rehearsal()
        if settles:
            with rehearsal():
                traced(*_copies(inputs))
            generators.restore()
        try:
            outputs = compiled(*inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # The patch may have run before this graph, so the call is finished here and not begun again.
            generators.restore()
            outputs = traced(*_restored(inputs, before))  # An error of the model's own comes again.
            chosen = traced
            on_error(error)
            return outputs
        if not generators.restore():  # Inductor draws other random numbers than eager code would.
            with comparing:
                difference = mismatch(outputs, traced(*_copies(before)))
            if difference is None:
                chosen = compiled
                return outputs
            on_mismatch(difference)
        chosen = traced
        with replacing:
            return traced(*_restored(inputs, before))

    return run


def _copies(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.clone() if isinstance(x, Tensor) and not isinstance(x, nn.Parameter) else x for x in inputs)


def _restored(inputs: tuple[Any, ...], before: tuple[Any, ...]) -> tuple[Any, ...]:
    for given, original in zip(inputs, before, strict=True):
        if given is not original and not torch.equal(given, original):
            given.copy_(original)
    return inputs
