"""Puts the inputs of a call back as they were, so that the call can be made again."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .tensors import are_equal

TORCHS_OWN = frozenset(vars(torch.nn.Module()))


class SavedInputs:
    """Copies of tensors, since models add to them in place; the contents of lists and dicts; torch's random state.

    Weights are not copied, nor are the tensors in a dict: those are options and caches, and may be large.
    Of a module's `attributes` the plain ones are put back too: some models keep a cache there.
    """

    def __init__(self, inputs: Iterable[Any], on_host: bool = False, attributes: dict[str, Any] | None = None) -> None:
        self._on_host = on_host
        self.tensors: list[tuple[Tensor, Tensor]] = []  # Each input, with its copy.
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._save(tuple(inputs), with_tensors=True)
        self._attributes = attributes or {}
        self._plain = {name: x for name, x in self._attributes.items() if name not in TORCHS_OWN and not callable(x)}
        self._save(tuple(self._plain.values()), with_tensors=False)
        gpus = {x.get_device() for x, _ in self.tensors if x.is_cuda}
        generators = [torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)]
        self._generators = [(generator, generator.get_state()) for generator in generators]

    def drew_random_numbers(self) -> bool:
        return any(not torch.equal(generator.get_state(), state) for generator, state in self._generators)

    def restore(self) -> None:
        """In the caller's own objects. A copy may have other strides, and so would get another graph."""
        for x, copy in self.tensors:
            if not are_equal(x, copy):
                x.copy_(copy)
        self._attributes.update(self._plain)
        for container, before in self._containers.values():
            if _identities(container) != _identities(before):  # Another thread may be reading the others.
                container.clear()
                (container.update if type(container) is dict else container.extend)(before)
        for generator, state in self._generators:
            generator.set_state(state)

    def _save(self, value: Any, with_tensors: bool) -> None:
        kind = type(value)
        if kind is Tensor and with_tensors:
            self.tensors.append((value, value.to("cpu" if self._on_host else value.device, copy=True)))
        elif kind in (tuple, list, dict) and id(value) not in self._containers:
            if kind is not tuple:
                self._containers[id(value)] = value, value.copy()
            for item in value.values() if kind is dict else value:
                self._save(item, with_tensors and kind is not dict)


def _identities(container: dict[Any, Any] | list[Any]) -> list[tuple[Any, int]]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return [(key, id(item)) for key, item in items]
