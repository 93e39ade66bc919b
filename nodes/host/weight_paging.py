"""Some blocks reach a layer's weight without calling the layer. The pager behind that cannot be traced."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import comfy.ops
import torch

from ...compile_patches.held import held_attribute
from .failed_fetches import shortages_in_loras_raised, undone_on_error
from .paged_loras import repeatable

# The last is in newer ComfyUI only. Each takes the layer first.
FETCHERS = ("cast_bias_weight", "uncast_bias_weight", "linear_input_act")
_held = {name: held_attribute(comfy.ops, name) for name in FETCHERS if hasattr(comfy.ops, name)}


@functools.cache  # Graphs are guarded on the very function.
def _untraced(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    eager = undone_on_error(repeatable(function)) if name == "cast_bias_weight" else function
    outside_graph = torch.compiler.disable(eager)
    activations = getattr(comfy.ops, "INPUT_ACT_EAGER", {}) if name == "linear_input_act" else {}

    def fetch(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return eager(layer, *args, **kwargs)
        if "forward" not in layer.__dict__:  # A layer that is hidden from the compiler has one of its own.
            return function(layer, *args, **kwargs)
        if activations and len(args) == 2 and not kwargs and args[1] in activations:  # Unfused, it needs no break.
            return layer(activations[args[1]](args[0]))
        return outside_graph(layer, *args, **kwargs)

    return fetch


def hosts_fetcher() -> Any:
    """Without our wrapper, which another device's thread may have put in place."""
    return _held["cast_bias_weight"].unheld_value()


@contextlib.contextmanager
def outside_graphs() -> Iterator[None]:
    with contextlib.ExitStack() as stack, shortages_in_loras_raised():
        for name, held in _held.items():
            stack.enter_context(held.held_at(_untraced(name, held.unheld_value())))
        yield
