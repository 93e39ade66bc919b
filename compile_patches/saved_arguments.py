"""Puts the arguments of a call back as they were, so that it can be made again."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .comparison import tensors_in, write_back
from .generator_states import GeneratorStates


class SavedArguments:
    """Tensor arguments are copied, since blocks add to them in place.

    Options and caches stay the caller's own objects, which must see what the last call wrote. The tensors in them
    may be large, and are not copied.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._contents: dict[int, tuple[Any, Any]] = {}
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._originals = list(tensors_in([args, list(kwargs.values())]))
        self._args, self._kwargs = self._save(args), {name: self._save(value) for name, value in kwargs.items()}
        self.generators = GeneratorStates(self._originals)
        self._intact = list(self._copies())  # For each original, a tensor with its first values.

    def restored(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """For one more call, which may write to them. One intact set stays behind for `rewind`."""
        self._restore_state()
        pairs = zip(self._originals, self._copies(), strict=True)
        self._intact = [own if torch.equal(own, copy) else copy for own, copy in pairs]
        needed = set(map(id, self._intact))
        return _cloned(self._args, needed), {name: _cloned(value, needed) for name, value in self._kwargs.items()}

    def rewind(self) -> None:
        """Restores the caller's own tensors. A copy may have other strides, and so would get another graph."""
        self._restore_state()
        for own, before in self._lists:
            own[:] = before
        write_back(self._originals, self._intact)

    def _copies(self) -> Iterator[Tensor]:
        return tensors_in([self._args, list(self._kwargs.values())])

    def _restore_state(self) -> None:
        self.generators.restore()
        for container, before in self._contents.values():
            if _identities(container) != _identities(before):  # Another thread may be reading the others.
                container.clear()
                (container.update if type(container) is dict else container.extend)(before)

    def _save(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone()
        if type(value) is list:
            self._lists.append((value, value.copy()))
        if type(value) in (list, tuple):
            return type(value)(map(self._save, value))
        self._note(value)
        return value

    def _note(self, value: Any) -> None:
        if type(value) not in (dict, list, tuple) or id(value) in self._contents:
            return
        if type(value) is not tuple:
            self._contents[id(value)] = value, value.copy()
        for item in value.values() if type(value) is dict else value:
            self._note(item)


def _cloned(value: Any, ids: set[int]) -> Any:
    """Clones the lists, and the tensors with these ids."""
    if isinstance(value, Tensor):
        return value.clone() if id(value) in ids else value
    return type(value)(_cloned(item, ids) for item in value) if type(value) in (list, tuple) else value


def _identities(container: dict[Any, Any] | list[Any]) -> list[tuple[Any, int]]:
    return [
        (key, id(item)) for key, item in (container.items() if isinstance(container, dict) else enumerate(container))
    ]
