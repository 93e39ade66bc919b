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
from torch import Tensor

from ...compile_patches.opaque_layer import opaque_layer
from ...compile_patches.stand_ins import SLOT
from ...runtime.errors import is_out_of_memory
from ...runtime.held import held_attribute
from .products import formulas

Function = Callable[..., Any]


def _unless_stood_in_for(function: Function) -> Function:
    """Traces ComfyUI's function for a layer that is traced itself."""
    outside_graph = torch.compiler.disable(function)

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        is_hidden = torch.compiler.is_dynamo_compiling() and SLOT in layer.__dict__
        return (outside_graph if is_hidden else function)(layer, *args, **kwargs)

    return call


def _from_slot(
    layer: Any,
    input: Tensor | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    bias_dtype: torch.dtype | None = None,
    offloadable: bool = False,
    *_: Any,
    **__: Any,
) -> tuple[Any, ...]:
    """The rest of ComfyUI's arguments say how to add a LoRA, which has been done."""
    (weight, bias), like = layer.sagepatch_slot.inputs, layer.weight if input is None else input
    dtype = like.dtype if dtype is None else dtype
    weights = [formulas.cast(weight, dtype), formulas.cast(bias, dtype if bias_dtype is None else bias_dtype)]
    weights = [x if x is None or device is None else x.to(device) for x in weights]
    return (*weights, None) if offloadable else tuple(weights)


def _cast(function: Function) -> Function:
    otherwise = _unless_stood_in_for(function)

    def cast_bias_weight(layer: Any, *args: Any, **kwargs: Any) -> Any:
        # Only a weight and a bias: the slot of an 8-bit product holds scales too.
        if SLOT not in layer.__dict__ or len(layer.sagepatch_slot.inputs) != 2:
            return otherwise(layer, *args, **kwargs)
        return _from_slot(layer, *args, **kwargs)

    return cast_bias_weight


def _uncast(function: Function) -> Function:
    otherwise = _unless_stood_in_for(function)

    def uncast_bias_weight(layer: Any, weight: Any, bias: Any, offload_stream: Any) -> None:
        if offload_stream is not None:
            otherwise(layer, weight, bias, offload_stream)

    return uncast_bias_weight


def _with_activation(function: Function) -> Function:
    otherwise, activations = _unless_stood_in_for(function), getattr(comfy.ops, "INPUT_ACT_EAGER", {})

    def linear_input_act(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if SLOT not in layer.__dict__ or kwargs or len(args) != 2 or args[1] not in activations:
            return otherwise(layer, *args, **kwargs)
        (x, activation), slot = args, layer.sagepatch_slot
        if slot.formula is formulas.rotated_int8_linear:
            inputs: Any = (*slot.inputs, activation)
            if (out := slot.formula(layer, x, *inputs)) is not None:
                return out
        elif slot.formula is not None:
            return layer(activations[activation](x))
        if slot.after_activation is None or not (torch.compiler.is_dynamo_compiling() and slot.may_use_op()):
            return otherwise(layer, x, activation)
        return opaque_layer(x, slot.place, layer.out_features, activation)

    return linear_input_act


# The last is in newer ComfyUI only.
WRAPPERS = {"cast_bias_weight": _cast, "uncast_bias_weight": _uncast, "linear_input_act": _with_activation}
_held = {name: held_attribute(comfy.ops, name) for name in WRAPPERS if hasattr(comfy.ops, name)}


@functools.cache  # Graphs are guarded on the very function.
def _wrapped(name: str, function: Function) -> Function:
    return WRAPPERS[name](function)


def after_activation(layer: Any, x: Tensor, activation: str) -> Tensor:
    return _held["linear_input_act"].unheld_value()(layer, x, activation)


def fetcher_is_comfyuis() -> bool:
    """A pack's own may do anything to a weight, at each call."""
    return all(getattr(held.unheld_value(), "__globals__", None) is vars(comfy.ops) for held in _held.values())


@contextlib.contextmanager
def through_slots() -> Iterator[None]:
    with contextlib.ExitStack() as stack, _shortages_in_loras_raised():
        for name, held in _held.items():
            stack.enter_context(held.held_at(_wrapped(name, held.unheld_value())))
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
