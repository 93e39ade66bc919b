"""Lets a call that is made again draw the same random numbers."""

from collections.abc import Iterable

import torch
from torch import Tensor


class GeneratorStates:
    """Of torch's default generators, for the CPU and the inputs' GPUs."""

    def __init__(self, inputs: Iterable[object]) -> None:
        gpus = {x.get_device() for x in inputs if isinstance(x, Tensor) and x.is_cuda}
        generators = [torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)]
        self._states = [(generator, generator.get_state()) for generator in generators]

    def drawn_from(self) -> bool:
        return any(not torch.equal(generator.get_state(), state) for generator, state in self._states)

    def restore(self) -> bool:
        """True if any had been drawn from."""
        if drawn := self.drawn_from():
            for generator, state in self._states:
                generator.set_state(state)
        return drawn
