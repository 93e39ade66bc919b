"""Starts a kernel that has run with such arguments before without Triton's look-up, which doubles a launch's cost."""

from typing import Any

import triton
from torch import Tensor

from ...runtime.torch_private import current_gpu, raw_stream

TRITON = tuple(map(int, triton.__version__.split(".")[:2]))
KNOWN_LAUNCHER = TRITON <= (3, 8)
MOST_REMEMBERED = 4096
PLAIN = frozenset({int, float, bool, type(None)})
_compiled: dict[tuple[object, ...], Any] = {}


def start(kernel: Any, programs: int, *arguments: Any, **options: int | None) -> None:
    """Every argument goes by position, and every tensor is on the current device."""
    key = (id(kernel), *_fingerprints(arguments), *options.values())
    if (compiled := _compiled.get(key)) is None:
        if len(_compiled) >= MOST_REMEMBERED:
            _compiled.clear()
        # Triton 3.10 no longer fuses a multiply and an add unless asked. The interpreter returns None.
        _compiled[key] = kernel[(programs,)](*arguments, enable_fp_fusion=True, **options)
        return
    # Given a tensor, the launcher asks the driver about its memory, which takes time and fails in a CUDA graph.
    plain = [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments]
    if KNOWN_LAUNCHER:  # Without the three arguments that serve Triton's own profiler.
        stream = raw_stream(current_gpu())
        compiled.run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *plain)
    else:
        compiled[programs, 1, 1](*plain)


def _fingerprints(arguments: tuple[Any, ...]) -> list[object]:
    """At least all that Triton compiles differently for. The first argument names the device."""
    marks: list[object] = [getattr(arguments[0], "base", arguments[0]).get_device()]
    for x in arguments:
        if type(x) in PLAIN:
            marks.append(x)
        elif isinstance(x, Tensor):
            marks += x.dtype, x.data_ptr() % 16
        else:  # A tensor descriptor, whose base is always aligned.
            marks += x.base.dtype, *x.block_shape
    return marks
