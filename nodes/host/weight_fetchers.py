"""Some blocks reach a layer's weight without calling the layer. The pager behind that cannot be traced."""

import contextlib
import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import comfy.ops
import torch

from ...runtime.errors import is_out_of_memory
from ...runtime.held import held_attribute

# The last is in newer ComfyUI only. Each takes the layer first.
FETCHERS = ("cast_bias_weight", "uncast_bias_weight", "linear_input_act")
_held = {name: held_attribute(comfy.ops, name) for name in FETCHERS if hasattr(comfy.ops, name)}


@functools.cache  # Graphs are guarded on the very function.
def _untraced(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    outside_graph = torch.compiler.disable(function)
    activations = getattr(comfy.ops, "INPUT_ACT_EAGER", {}) if name == "linear_input_act" else {}

    def fetch(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A layer that is hidden from the compiler has a forward of its own.
        if not torch.compiler.is_dynamo_compiling() or "forward" not in layer.__dict__:
            return function(layer, *args, **kwargs)
        if activations and len(args) == 2 and not kwargs and args[1] in activations:  # Unfused, it needs no break.
            return layer(activations[args[1]](args[0]))
        return outside_graph(layer, *args, **kwargs)

    return fetch


def hosts_fetcher() -> Any:
    """Without our wrapper, which another device's thread may have put in place."""
    return _held["cast_bias_weight"].unheld_value() if "cast_bias_weight" in _held else None


@contextlib.contextmanager
def outside_graphs() -> Iterator[None]:
    with contextlib.ExitStack() as stack, _shortages_in_loras_raised():
        for name, held in _held.items():
            stack.enter_context(held.held_at(_untraced(name, held.unheld_value())))
        yield


@contextlib.contextmanager
def _shortages_in_loras_raised() -> Iterator[None]:
    """The host's LoRA code logs any error and goes on without the LoRA. Its log line is the only place to notice."""
    thread = threading.get_ident()

    def raise_shortage(record: logging.LogRecord) -> bool:
        in_a_lora = record.thread == thread and record.levelno == logging.ERROR and "weight_adapter" in record.pathname
        if in_a_lora and _handling_a_shortage():
            raise  # Naming the error here would tie it, and its tensors, into a cycle.
        return True

    logging.root.addFilter(raise_shortage)
    try:
        yield
    finally:
        logging.root.removeFilter(raise_shortage)


def _handling_a_shortage() -> bool:
    error = sys.exc_info()[1]
    return error is not None and is_out_of_memory(error)
