"""Checks one graph against its own uncompiled operations, for code that must not run twice."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from .comparison import mismatch

Graph = Callable[..., Any]
MOST_REPEATS = 3  # Uncompiled; then, if the weights may have settled meanwhile, both once more.


def checked_once(
    compiled: Graph,
    traced: Graph,
    settles: bool,
    rehearsal: Callable[[], AbstractContextManager[object]],
    on_mismatch: Callable[[str], None],
) -> Graph:
    """Dynamo writes Python state outside the graph, so a patch that keeps some sees a single call."""
    chosen: Graph | None = None

    def run(*inputs: Any) -> Any:
        nonlocal chosen
        if chosen is not None:
            return chosen(*inputs)
        before, generators = _copies(inputs), _GeneratorStates(inputs)
        rehearsals = [rehearsal() for _ in range(MOST_REPEATS)]

        def difference_of(outputs: Any) -> str | None:
            with rehearsals.pop():
                return mismatch(outputs, traced(*_copies(before)))

        outputs = compiled(*inputs)
        if not generators.restore():  # Inductor draws other random numbers than eager code would.
            if (difference := difference_of(outputs)) and settles:
                with rehearsals.pop():
                    outputs = compiled(*_restored(inputs, before))
                difference = difference_of(outputs)
            if difference is None:
                chosen = compiled
                return outputs
            on_mismatch(difference)
        chosen = traced
        return traced(*_restored(inputs, before))

    return run


class _GeneratorStates:
    """Of torch's default generators, for the CPU and the inputs' GPUs."""

    def __init__(self, inputs: tuple[Any, ...]) -> None:
        gpus = {x.get_device() for x in inputs if isinstance(x, Tensor) and x.is_cuda}
        generators = [torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)]
        self._states = [(generator, generator.get_state()) for generator in generators]

    def restore(self) -> bool:
        """True if any had been drawn from."""
        drawn = [(each, state) for each, state in self._states if not torch.equal(each.get_state(), state)]
        for generator, state in drawn:
            generator.set_state(state)
        return bool(drawn)


def _copies(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.clone() if isinstance(x, Tensor) and not isinstance(x, nn.Parameter) else x for x in inputs)


def _restored(inputs: tuple[Any, ...], before: tuple[Any, ...]) -> tuple[Any, ...]:
    for given, original in zip(inputs, before, strict=True):
        if given is not original and not torch.equal(given, original):
            given.copy_(original)
    return inputs
