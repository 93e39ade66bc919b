"""One call of a block, and the observer that a run reports to."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .cache import CompileCache
from .comparison import tensors_in
from .forwards import Forward
from .paging import Stamps
from .saved_arguments import SavedArguments

if TYPE_CHECKING:
    from .graphs import BlockKind

Shapes = tuple[torch.Size, ...]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class CompileReport:
    graphs: int = 0  # New in this run.
    seconds: float = 0.0
    compiled_calls: int = 0
    eager_calls: int = 0
    reasons: list[str] = field(default_factory=list)  # One for each time that a kind was compiled.
    fallbacks: dict[str, str] = field(default_factory=dict)  # Kind to cause and cure.
    check_failed: bool = False


class Observer:
    """One run's report, and what a host can hook into."""

    def __init__(self, report: CompileReport, cache: CompileCache) -> None:
        self.report, self.cache = report, cache

    def count_uncompiled(self, kind: str, cause: str) -> None:
        self.report.eager_calls += 1
        if kind not in self.report.fallbacks:
            self.report.fallbacks[kind] = cause
            self.fell_back(f"{kind} runs uncompiled, with the same result: {cause}.")

    def irregular(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds a call that may compile and compare, and so allocates as no other step does."""
        return contextlib.nullcontext()

    def compiling(self, kind: "BlockKind", reason: str) -> None:
        """May raise a BaseException to cancel."""

    def fell_back(self, message: str) -> None:
        """Once a run for each kind that runs uncompiled."""

    def rehearsal(self) -> contextlib.AbstractContextManager[object]:
        """Called before a compiled call. A repeat of that call runs in the context."""
        return contextlib.nullcontext()

    def retry(self) -> contextlib.AbstractContextManager[object]:
        """The same for a call that replaces one which may not have finished."""
        return contextlib.nullcontext()


class BlockCall(NamedTuple):
    forward: Forward
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    patched: bool  # Another node's code runs inside. It may keep state, so only the graphs are run twice.
    stamps: Stamps
    simplify: Callable[[tuple[Any, ...], dict[str, Any]], Arguments]  # For the compiler alone, since it may copy.

    def eagerly(self) -> Any:
        return self.forward(*self.args, **self.kwargs)

    def again(self, saved: SavedArguments | None) -> "BlockCall":
        if saved is None:
            return self
        args, kwargs = saved.restored()
        return self._replace(args=args, kwargs=kwargs)

    def shapes(self) -> Shapes:
        return tuple(x.shape for x in tensors_in([self.args, list(self.kwargs.values())]))
