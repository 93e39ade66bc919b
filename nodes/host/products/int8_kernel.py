"""The product of int8 rows and int8 weights, with both scales and the bias applied before it is stored."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....attention.backends.base import nvidia_generation
from ....attention.kernels.starter import start

# On an H200 these reach 1,070 to 1,310 TOPS, and larger tiles less. They fit the shared memory of an RTX card too.
TILE, WARPS, STAGES = 128, 8, 3
ROW_TILES_IN_A_GROUP = 8  # Programs that run together then share their rows and their weights in the L2 cache.


@triton.jit(do_not_specialize=["rows"])
def _multiply(x, weight, x_scale, scale, bias, out, rows, columns, depth, TILE: tl.constexpr, GROUP: tl.constexpr):
    in_a_group = GROUP * tl.cdiv(columns, TILE)
    first = tl.program_id(0) // in_a_group * GROUP
    height, place = tl.minimum(tl.cdiv(rows, TILE) - first, GROUP), tl.program_id(0) % in_a_group
    row = (first + place % height) * TILE + tl.arange(0, TILE)
    column = place // height * TILE + tl.arange(0, TILE)
    read_row, read_column = tl.minimum(row, rows - 1), tl.minimum(column, columns - 1)
    x += read_row[:, None].to(tl.int64) * depth + tl.arange(0, TILE)[None, :]
    weight += read_column[None, :].to(tl.int64) * depth + tl.arange(0, TILE)[:, None]
    sums = tl.zeros((TILE, TILE), tl.int32)
    for _ in range(depth // TILE):
        sums = tl.dot(tl.load(x), tl.load(weight), sums, out_dtype=tl.int32)
        x += TILE
        weight += TILE
    # In this order it rounds as Kitchen does.
    values = sums.to(tl.float32) * tl.load(x_scale + read_row)[:, None] * tl.load(scale + read_column)[None, :]
    if bias is not None:
        values += tl.load(bias + read_column).to(tl.float32)[None, :]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(out + row[:, None].to(tl.int64) * columns + column[None, :], values.to(out.dtype.element_ty), inside)


def multiplied(
    x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """x is (rows, depth) and the weight (columns, depth), in whole tiles of depth, with an fp32 scale for each row.

    All are dense, and on the current device.
    """
    (rows, depth), columns = x.shape, weight.shape[0]
    out = torch.empty((rows, columns), dtype=dtype, device=x.device)
    start(
        _multiply, -(-rows // TILE) * -(-columns // TILE),
        x, weight, x_scale, scale, bias, out, rows, columns, depth, TILE, ROW_TILES_IN_A_GROUP,
        num_warps=WARPS, num_stages=STAGES, maxnreg=_most_registers(x.device),
    )  # fmt: skip
    return out


@functools.cache
def _most_registers(device: torch.device) -> int | None:
    """With one more, a Hopper SM would hold a single program, whose stores nothing overlaps."""
    return 128 if nvidia_generation(device) == 90 else None
