"""A model call, and the parts that our nodes add to it."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .saved_inputs import SavedInputs
from .tensors import tensors_in

# How far the output of a sound call may be from stock's. See "The verdict" in docs/reliability.md.
LEAST_TOLERANCE = 0.15


@dataclass
class ModelCall:
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device

    def recover(self) -> None:
        """Clears up after an attempt that ended in an error."""

    def attributes(self) -> dict[str, Any]:
        """Those of the model, in which it may keep something from one call to the next."""
        return {}

    def saved(self) -> SavedInputs:
        return SavedInputs([*self.args, *self.kwargs.values()], attributes=self.attributes())

    def shapes(self) -> list[torch.Size]:
        return [x.shape for x in tensors_in([self.args, list(self.kwargs.values())])]


class Captured:
    """A part's share in one CUDA graph: what its Python would do at each call."""

    def is_due_in_python(self) -> bool:
        """Has it work to do in this call that the graph lacks?"""
        return False

    def replayed(self) -> None:
        """Counts the call."""


class Part:
    """What one node adds to one model's calls, for one run."""

    name: str
    required = False  # It stays even if it gains nothing.
    is_replayed = False  # Any of this run's calls may come from a CUDA graph.
    tolerance = LEAST_TOLERANCE
    stepped_aside: str | None = None  # Why.
    fault: str | None = None  # Set only if that was for a fault of its own.

    def applied(self, call: Any, trial: bool) -> contextlib.AbstractContextManager[object]:
        """Turns it on for one call. A trial call is neither counted nor changes what later calls do."""
        raise NotImplementedError

    def start_over(self) -> None:
        """Forgets the run's first call, whose output is not used."""

    def was_hindered(self) -> bool:
        """Did something that a restart may cure keep it from its full speed?"""
        return False

    def lacks(self) -> list[str]:
        """Names what it could not use for now. A verdict against it holds until one of them works."""
        return []

    def replaying(self, call: Any, trial: bool) -> contextlib.AbstractContextManager[object]:
        """The little of `applied` that a replayed call needs. If no graph serves the call, `applied` follows."""
        return contextlib.nullcontext()

    def graph_key(self) -> Hashable:
        """While it is applied or replaying: whatever decides the kernels that it launches in this call."""
        return None

    def capturing(self) -> contextlib.AbstractContextManager[Captured]:
        """While it is applied: surrounds the capture of a call, which is not counted. Raises if there can be none."""
        return contextlib.nullcontext(Captured())


@contextlib.contextmanager
def applied(parts: Sequence[Part], call: ModelCall, trial: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for part in reversed(parts):
            stack.enter_context(part.applied(call, trial))
        yield
