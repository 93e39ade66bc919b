"""Checks one graph against its own uncompiled operations, where the whole block cannot be run twice."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..runtime.errors import is_out_of_memory
from .comparison import mismatch, write_back
from .generator_states import GeneratorStates
from .paging import MOST_COMPARISONS, were_paged

Graph = Callable[..., Any]
UNWRITTEN = (torch.empty, torch.empty_like, torch.empty_strided, "new_empty", "new_empty_strided")


class Caller(Protocol):
    """The block call that runs a graph."""

    @property
    def unchecked(self) -> list["NewGraph"]: ...

    def compares_whole_block(self) -> bool: ...

    def stamps(self) -> list[object]: ...

    def rehearsal(self) -> AbstractContextManager[object]: ...

    def retry(self) -> AbstractContextManager[object]: ...

    def failed_check(self, difference: str) -> None: ...

    def ran_out_of_memory(self) -> None: ...

    def gives_up_after(self, error: Exception) -> bool: ...


class NewGraph:
    """Unchecked until a block that ran it is compared: a cancel can come between compiling and comparing."""

    def __init__(self, compiled: Graph, traced: Graph, current_caller: Callable[[], Caller]) -> None:
        self._compiled, self._current_caller = compiled, current_caller
        self._checking_itself = checked_once(compiled, traced, current_caller)
        self.checked = False

    def run(self, *inputs: Any) -> Any:
        if self.checked:
            return self._compiled(*inputs)
        caller = self._current_caller()
        caller.unchecked.append(self)
        return (self._compiled if caller.compares_whole_block() else self._checking_itself)(*inputs)


def checked_once(compiled: Graph, traced: Graph, current_caller: Callable[[], Caller]) -> Graph:
    """Dynamo writes Python state outside the graph, so a patch that keeps some sees a single call."""
    chosen: Graph | None = None

    def run(*inputs: Any) -> Any:
        return check(inputs, MOST_COMPARISONS) if chosen is None else chosen(*inputs)

    def check(inputs: tuple[Any, ...], comparisons_left: int) -> Any:
        nonlocal chosen
        caller, before, generators = current_caller(), inputs, GeneratorStates(inputs)
        stamps, comparing, repeating, retrying = caller.stamps(), caller.rehearsal(), caller.rehearsal(), caller.retry()
        outputs = difference = None
        try:
            before = _copies(inputs)
            try:
                outputs = compiled(*inputs)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                # The patch may have run before this graph, so the call is finished here and not begun again.
                generators.restore()
                write_back(inputs, before)
                outputs = traced(*inputs)  # An error of the model's own comes again.
                chosen = traced if caller.gives_up_after(error) else None
                return outputs
            if not generators.restore():  # Inductor draws other random numbers than eager code would.
                with comparing:
                    difference = _difference_from(traced, before, inputs, outputs)
                if difference is None:
                    chosen = compiled
                    return outputs
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            generators.restore()
            caller.ran_out_of_memory()
            repeating = retrying
        del outputs
        write_back(inputs, before)
        del before
        with repeating:
            if difference and comparisons_left > 1 and were_paged(stamps, caller.stamps()):
                return check(inputs, comparisons_left - 1)
            if difference:
                caller.failed_check(difference)
            chosen = traced
            return traced(*inputs)

    return run


def zero_new_buffers(module: torch.fx.GraphModule) -> None:
    """A graph may end in the buffer for a kernel that cannot be traced. Its leftovers would fail the comparison."""
    graph = module.graph
    if buffers := [node for node in graph.nodes if node.op.startswith("call_") and node.target in UNWRITTEN]:
        for buffer in buffers:
            with graph.inserting_after(buffer):
                graph.call_method("zero_", (buffer,))
        module.recompile()


def _difference_from(traced: Graph, before: tuple[Any, ...], after: tuple[Any, ...], outputs: Any) -> str | None:
    """What a graph writes to its inputs is a result too, and may be its only one."""
    copies = _copies(before)
    expected = traced(*copies)
    copied = [at for at, copy in enumerate(copies) if copy is not before[at]]
    written = [at for at in copied if not torch.equal(copies[at], before[at])]
    # Copies share no memory, so a view of a written input would look like a stray write.
    rightly_changed = {_memory_of(after[at]) for at in written}
    written += [
        at for at in copied if not torch.equal(after[at], before[at]) and _memory_of(after[at]) not in rightly_changed
    ]
    return mismatch([outputs, [after[at] for at in written]], [expected, [copies[at] for at in written]])


def _memory_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr() if type(x) is Tensor else id(x)  # A subclass may have no storage.


def _copies(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.clone() if isinstance(x, Tensor) and not isinstance(x, nn.Parameter) else x for x in inputs)
