"""Starts a kernel that has run with such arguments before without Triton's look-up, which doubles a launch's cost."""

from typing import Any

from torch import Tensor

MOST_REMEMBERED = 4096
PLAIN = frozenset({int, float, bool, type(None)})
_compiled: dict[tuple[object, ...], Any] = {}


def start(kernel: Any, programs: int, *arguments: Any, **options: int | None) -> None:
    """Every argument goes by position, and every tensor is on the current device."""
    key = (id(kernel), *[x if type(x) in PLAIN else _fingerprint(x) for x in arguments], *options.values())
    if (compiled := _compiled.get(key)) is not None:
        compiled[programs, 1, 1](*arguments)
        return
    if len(_compiled) >= MOST_REMEMBERED:
        _compiled.clear()
    _compiled[key] = kernel[(programs,)](*arguments, **options)  # The interpreter returns None.


def _fingerprint(argument: Any) -> object:
    """At least all that Triton compiles differently for."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16, argument.get_device()
    return (_fingerprint(argument.base), *argument.block_shape) if hasattr(argument, "block_shape") else argument
