"""Some blocks, such as Z-Image's, fetch a norm's weight themselves. The pager behind that cannot be traced."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import comfy.ops
import torch

from ...compile_patches.held import HeldGlobal

_fetchers = [
    HeldGlobal[Any](functools.partial(getattr, comfy.ops, name), functools.partial(setattr, comfy.ops, name))
    for name in ("cast_bias_weight", "uncast_bias_weight")
]


@functools.cache  # Graphs are guarded on the very function.
def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    outside_graph = torch.compiler.disable(function)

    def fetch(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A layer that is hidden from the compiler has a `forward` of its own.
        hidden = torch.compiler.is_dynamo_compiling() and "forward" in layer.__dict__
        return (outside_graph if hidden else function)(layer, *args, **kwargs)

    return fetch


@contextlib.contextmanager
def outside_graphs() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for fetcher in _fetchers:
            stack.enter_context(fetcher.held_at(_untraced(fetcher.unheld_value())))
        yield
