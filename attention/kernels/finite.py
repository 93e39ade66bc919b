"""One pass over a dense tensor that sets a flag if any value is not finite."""

import triton
import triton.language as tl
from torch import Tensor

from .starter import start

BLOCK = 8192


@triton.jit(do_not_specialize_on_alignment=["alarm"])
def _scan(x, alarm, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    zeros = tl.load(x + offsets, mask=offsets < count, other=0.0).to(tl.float32) * 0.0
    tl.store(alarm, 1, mask=tl.sum(zeros) != 0)


def flag_non_finite(x: Tensor, alarm: Tensor) -> None:
    start(_scan, -(-x.numel() // BLOCK), x, alarm, x.numel(), BLOCK, num_warps=8)
