"""Starts a kernel that has run with such arguments before without Triton's look-up, which doubles a launch's cost."""

from typing import Any

import torch
import triton
from torch import Tensor

TRITON = tuple(map(int, triton.__version__.split(".")[:2]))
KNOWN_LAUNCHER = TRITON <= (3, 8)
MOST_REMEMBERED = 4096
PLAIN = frozenset({int, float, bool, type(None)})
_compiled: dict[tuple[object, ...], Any] = {}


def start(kernel: Any, programs: int, *arguments: Any, **options: int | None) -> None:
    """Every argument goes by position, and every tensor is on the current device."""
    key = (id(kernel), *[x if type(x) in PLAIN else _fingerprint(x) for x in arguments], *options.values())
    if (compiled := _compiled.get(key)) is None:
        if len(_compiled) >= MOST_REMEMBERED:
            _compiled.clear()
        _compiled[key] = kernel[(programs,)](*arguments, **options)  # The interpreter returns None.
    elif KNOWN_LAUNCHER:  # Without the three arguments that serve Triton's own profiler.
        stream = torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())
        compiled.run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)
    else:
        compiled[programs, 1, 1](*arguments)


def _fingerprint(argument: Any) -> object:
    """At least all that Triton compiles differently for."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16, argument.get_device()
    return (_fingerprint(argument.base), *argument.block_shape) if hasattr(argument, "block_shape") else argument
