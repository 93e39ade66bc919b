"""The custom op for a linear layer with int8 weights, whose input is rotated and quantised row by row.

Comfy Kitchen serves it, or Kitchen's quantiser and our product where that is faster and gives Kitchen's very bits. So
the choice changes no picture, and need not be stored.
"""

import functools
import importlib
import logging
from collections.abc import Callable
from typing import Any

import comfy_kitchen
import torch
from torch import Tensor

from ....attention.backends.base import nvidia_generation, on_device_of
from ....runtime.current import one_off
from ....runtime.errors import describe, is_gpu_fault, is_out_of_memory
from ....runtime.timing import time_interleaved
from ....runtime.torch_private import untraced
from ..editor import notices

ROTATION = 256  # The one width for which Kitchen has a fused quantiser.
FEWEST_ROWS, MOST_TIMED_ROWS = 1024, 4096  # Fewer leave most of a card idle, and more cost memory and tell nothing new.
LEAST_GAIN = 1.03
Product = Callable[[Tensor, Tensor, Tensor, Tensor | None, int, str | None], Tensor]
_fastest: dict[tuple[object, ...], Product] = {}


def by_kitchen(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, group: int, activation: str | None
) -> Tensor:
    rotation = {"convrot": True, "convrot_groupsize": group} if group else {}
    return comfy_kitchen.int8_linear(x, weight, scale, bias, x.dtype, **rotation, input_act=activation)


def by_our_kernel(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, group: int, activation: str | None
) -> Tensor:
    kitchen, kernel = _kernels()
    with on_device_of(x):
        rows, row_scale = kitchen.quantize_int8_rowwise_convrot64(x.view(-1, x.shape[-1]), group, input_act=activation)
        return kernel.multiplied(rows, row_scale, weight, scale, bias, x.dtype).view(*x.shape[:-1], -1)


def _int8_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, group: int, activation: str | None
) -> Tensor:
    x, rows = x.contiguous(), x.numel() // x.shape[-1]
    if rows < FEWEST_ROWS or group != ROTATION:
        return by_kitchen(x, weight, scale, bias, group, activation)
    key = weight.shape, weight.stride(), scale.shape, scale.dtype, bias is None, activation, x.dtype, x.device
    if (product := _fastest.get(key)) is None:
        timed = x.view(rows, -1)[:MOST_TIMED_ROWS]
        product = _fastest[key] = _faster_product(timed, weight, scale, bias, group, activation)
    return product(x, weight, scale, bias, group, activation)


def _faster_product(x: Tensor, weight: Tensor, scale: Tensor, *rest: Any) -> Product:
    ours, kitchens = (functools.partial(product, x, weight, scale, *rest) for product in (by_our_kernel, by_kitchen))
    try:
        if not _may_try_our_kernel(x, weight, scale):
            return by_kitchen
        with one_off():
            if not torch.equal(ours(), kitchens()):
                return by_kitchen
            ms = time_interleaved({"ours": ours, "Kitchen": kitchens}, x.device, rounds=2, seconds=0.1)
    except Exception as error:
        if is_gpu_fault(error) or is_out_of_memory(error):
            raise
        said = f"int8 layers are left to Comfy Kitchen's kernel ({describe(error)}); no action is needed."
        notices.say_once(said, logging.INFO)
        return by_kitchen
    return by_our_kernel if ms["ours"] * LEAST_GAIN < ms["Kitchen"] else by_kitchen


def _may_try_our_kernel(x: Tensor, weight: Tensor, scale: Tensor) -> bool:
    """Where Kitchen itself would use that quantiser, and there is a scale for each output."""
    if nvidia_generation(x.device) < 80 or not kitchen_has_cuda():
        return False
    kitchen, (columns, depth) = _kernels()[0], weight.shape
    fits = depth <= kitchen._CONVROT_FUSED_MAX_K and kitchen._convrot_fused_shared_memory_fits(x, depth, ROTATION)
    return fits and weight.is_contiguous() and scale.dtype == torch.float32 and scale.numel() == columns


@functools.cache
def kitchen_has_cuda() -> bool:
    state = comfy_kitchen.list_backends().get("cuda", {})
    return bool(state.get("available")) and not state.get("disabled")


@functools.cache
def _kernels() -> tuple[Any, Any]:
    """Imported late, since they need CUDA and Triton."""
    return importlib.import_module("comfy_kitchen.backends.cuda"), importlib.import_module(".int8_kernel", __package__)


int8_linear = torch.library.custom_op("sagepatch::int8_linear", _int8_linear, mutates_args=())
_library = torch.library.Library("sagepatch", "IMPL")
for _device_key in ("CPU", "CUDA"):  # Past `custom_op`'s own wrappers.
    _library.impl("int8_linear", untraced(_int8_linear), _device_key)


@int8_linear.register_fake
def _(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))
