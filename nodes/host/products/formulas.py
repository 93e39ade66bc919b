"""The formulas of stand-ins. Each takes the layer, its input, and then the weights as the host fetched them."""

from typing import Any, NamedTuple

import comfy_kitchen
import torch
from torch import Tensor
from torch.nn import functional

from ....compile_patches.fusible import fusible
from .int8 import int8_linear


class Fp8(NamedTuple):
    """An fp8 tensor that is only stored so. It enters a graph as bytes: Triton has no fp8 type for an RTX 30."""

    bytes: Tensor
    dtype: torch.dtype
    scale: Tensor | None


Weight = Tensor | Fp8 | None


def _widen_in_kernels(bits: Tensor, stored: torch.dtype, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    narrow = bits.view(stored)
    return narrow.to(dtype) if scale is None else comfy_kitchen.dequantize_per_tensor_fp8(narrow, scale, dtype)


@fusible(_widen_in_kernels)
def widened(bits: Tensor, stored: torch.dtype, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    signed = bits.view(torch.int8).to(torch.int16)
    if stored == torch.float8_e5m2:  # It is fp16's upper byte.
        values = (signed << 8).view(torch.float16).float()
    else:  # One place lower in fp16's bits it is 256 times too small, subnormals included.
        halves = torch.where((signed & 0x7F) == 0x7F, 0x7E00, (signed << 7) & ~0x4000)
        values = halves.view(torch.float16).float() * 256
    return (values if scale is None else values * scale).to(dtype)


@fusible(lambda x, scale, dtype, is_one: comfy_kitchen.quantize_per_tensor_fp8(x, scale, dtype))
def quantised(x: Tensor, scale: Tensor, dtype: torch.dtype, is_one: bool) -> Tensor:
    largest = torch.finfo(dtype).max
    return (x.float() if is_one else x.float() * scale.reciprocal()).clamp(-largest, largest).to(dtype)


def cast(weight: Weight, dtype: torch.dtype) -> Any:
    if isinstance(weight, Fp8):
        return widened(weight.bytes, weight.dtype, weight.scale, dtype)
    return weight if weight is None or weight.dtype == dtype else weight.to(dtype)


def linear(layer: Any, x: Tensor, weight: Weight, bias: Weight) -> Tensor:
    return functional.linear(x, cast(weight, x.dtype), cast(bias, x.dtype))


def layer_norm(layer: Any, x: Tensor, weight: Weight, bias: Weight) -> Tensor:
    return functional.layer_norm(x, layer.normalized_shape, cast(weight, x.dtype), cast(bias, x.dtype), layer.eps)


def rms_norm(layer: Any, x: Tensor, weight: Weight, bias: Weight) -> Tensor:
    return functional.rms_norm(x, layer.normalized_shape, cast(weight, x.dtype), layer.eps)


def group_norm(layer: Any, x: Tensor, weight: Weight, bias: Weight) -> Tensor:
    return functional.group_norm(x, layer.num_groups, cast(weight, x.dtype), cast(bias, x.dtype), layer.eps)


def fp8_linear(
    layer: Any, x: Tensor, weight: Tensor, bias: Weight, scales: tuple[Tensor, Tensor, bool], dtype: torch.dtype
) -> Tensor | None:
    """`scales` has the weight's, the input's, and whether that is 1. ComfyUI multiplies in fp8 only for `dtype`."""
    if x.dtype != dtype or x.ndim < 2:
        return None
    rows = quantised(x.reshape(-1, x.shape[-1]), scales[1], weight.dtype, scales[2]).contiguous()
    out = torch._scaled_mm(rows, weight.t(), scales[1], scales[0], cast(bias, dtype), out_dtype=dtype)
    return out.view(*x.shape[:-1], weight.shape[0])


def rotated_int8_linear(
    layer: Any,
    x: Tensor,
    weight: Tensor,
    bias: Weight,
    scale: Tensor,
    group: int,
    dtype: torch.dtype,
    activation: str | None = None,
) -> Tensor | None:
    """`group` is the width of ConvRot's rotation, or 0.

    The activation of the input rides along in the quantiser. ComfyUI then multiplies in int8 only for `dtype`.
    """
    if activation is not None and x.dtype != dtype:
        return None
    return int8_linear(x, weight, scale, cast(bias, x.dtype), group, activation)
