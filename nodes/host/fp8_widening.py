"""Widens a layer's fp8 weight and bias in one launch, to the same bits as torch's cast. It needs no fp8 type."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...attention.kernels.starter import start

BLOCK = 4096


@triton.jit
def _widen_block(source, target, block, count, E4M3: tl.constexpr, BLOCK: tl.constexpr):
    offsets = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    bits = tl.load(source + offsets, mask=offsets < count).to(tl.uint16)
    if E4M3:  # One place lower in fp16's bits it is 256 times too small, subnormals included.
        halves = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        halves = tl.where((bits & 0x7F) == 0x7F, 0x7E00, halves).to(tl.uint16)
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:  # e5m2 is fp16's upper byte.
        values = (bits << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    tl.store(target + offsets, values.to(target.dtype.element_ty), mask=offsets < count)


@triton.jit
def _widen(weight, wide_weight, weights, bias, wide_bias, biases, E4M3: tl.constexpr, BLOCK: tl.constexpr):
    beyond_weights = tl.program_id(0) - tl.cdiv(weights, BLOCK)
    if beyond_weights < 0:
        _widen_block(weight, wide_weight, tl.program_id(0), weights, E4M3, BLOCK)
    elif bias is not None:
        _widen_block(bias, wide_bias, beyond_weights, biases, E4M3, BLOCK)


def widened(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Both are dense, of one fp8 dtype, and on the current device."""
    wide_weight = torch.empty_like(weight, dtype=dtype)
    wide_bias = None if bias is None else torch.empty_like(bias, dtype=dtype)
    weights, biases = weight.numel(), 0 if bias is None else bias.numel()
    start(
        _widen, -(-weights // BLOCK) - (-biases // BLOCK),
        weight.view(torch.uint8), wide_weight, weights, None if bias is None else bias.view(torch.uint8), wide_bias,
        biases, weight.dtype == torch.float8_e4m3fn, BLOCK, num_warps=8,
    )  # fmt: skip
    return wide_weight, wide_bias
