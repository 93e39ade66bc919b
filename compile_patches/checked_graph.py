"""Checks one graph against its own uncompiled operations, for code that must not run twice."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .comparison import mismatch, write_back
from .generator_states import GeneratorStates
from .paging import MOST_COMPARISONS, were_paged

Graph = Callable[..., Any]


class Caller(Protocol):
    """The block call that runs a graph."""

    def stamps(self) -> list[object]: ...

    def rehearsal(self) -> AbstractContextManager[object]: ...

    def failed_check(self, difference: str) -> None: ...

    def ran_out_of_memory(self) -> None: ...

    def gives_up_after(self, error: Exception) -> bool: ...


def checked_once(compiled: Graph, traced: Graph, current_caller: Callable[[], Caller]) -> Graph:
    """Dynamo writes Python state outside the graph, so a patch that keeps some sees a single call."""
    chosen: Graph | None = None

    def run(*inputs: Any) -> Any:
        return check(inputs, MOST_COMPARISONS) if chosen is None else chosen(*inputs)

    def check(inputs: tuple[Any, ...], comparisons_left: int) -> Any:
        nonlocal chosen
        caller, before, generators = current_caller(), inputs, GeneratorStates(inputs)
        stamps, comparing, repeating = caller.stamps(), caller.rehearsal(), caller.rehearsal()
        outputs, difference, had_room = None, None, False
        with suppress(torch.OutOfMemoryError):
            before = _copies(inputs)
            try:
                outputs = compiled(*inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                # The patch may have run before this graph, so the call is finished here and not begun again.
                generators.restore()
                write_back(inputs, before)
                outputs = traced(*inputs)  # An error of the model's own comes again.
                chosen = traced if caller.gives_up_after(error) else None
                return outputs
            if not generators.restore():  # Inductor draws other random numbers than eager code would.
                with comparing:
                    difference = mismatch(outputs, traced(*_copies(before)))
                if difference is None:
                    chosen = compiled
                    return outputs
            had_room = True
        del outputs
        generators.restore()
        write_back(inputs, before)
        del before
        with repeating:
            if not had_room:  # The graph stays unchecked.
                caller.ran_out_of_memory()
                return traced(*inputs)
            if difference and comparisons_left > 1 and were_paged(stamps, caller.stamps()):
                return check(inputs, comparisons_left - 1)
            if difference:
                caller.failed_check(difference)
            chosen = traced
            return traced(*inputs)

    return run


def _copies(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.clone() if isinstance(x, Tensor) and not isinstance(x, nn.Parameter) else x for x in inputs)
