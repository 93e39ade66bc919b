"""Widens an fp8 tensor outside a graph, to the same bits as torch's slower cast. It needs no fp8 type."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....attention.kernels.starter import start

BLOCK = 4096


@triton.jit
def _widen(source, target, count, E4M3: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    bits = tl.load(source + offsets, mask=offsets < count).to(tl.uint16)
    if E4M3:  # One place lower in fp16's bits it is 256 times too small, subnormals included.
        halves = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        halves = tl.where((bits & 0x7F) == 0x7F, 0x7E00, halves).to(tl.uint16)
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:  # e5m2 is fp16's upper byte.
        values = (bits << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    tl.store(target + offsets, values.to(target.dtype.element_ty), mask=offsets < count)


def widened(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` is dense and on the current device."""
    wide, count = torch.empty_like(x, dtype=dtype), x.numel()
    is_e4m3 = x.dtype == torch.float8_e4m3fn
    start(_widen, -(-count // BLOCK), x.view(torch.uint8), wide, count, is_e4m3, BLOCK, num_warps=8)
    return wide
