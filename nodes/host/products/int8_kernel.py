"""The product of int8 rows and int8 weights, with both scales and the bias applied before it is stored."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....attention.kernels.starter import start

ROW_TILES_IN_A_GROUP = 8  # Programs that run together then share their rows and their weights in the L2 cache.


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x, weight, x_scale, weight_scale, bias, out, rows, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, TILE_DEPTH: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    in_a_group = GROUP * tl.cdiv(COLUMNS, TILE_COLUMNS)
    first = tl.program_id(0) // in_a_group * GROUP
    height, place = tl.minimum(tl.cdiv(rows, TILE_ROWS) - first, GROUP), tl.program_id(0) % in_a_group
    row = (first + place % height) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    column = place // height * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    read_row, read_column = tl.minimum(row, rows - 1), tl.minimum(column, COLUMNS - 1)
    x += read_row[:, None].to(tl.int64) * DEPTH + tl.arange(0, TILE_DEPTH)[None, :]
    weight += read_column[None, :].to(tl.int64) * DEPTH + tl.arange(0, TILE_DEPTH)[:, None]
    sums = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.int32)
    for _ in range(DEPTH // TILE_DEPTH):
        sums = tl.dot(tl.load(x), tl.load(weight), sums, out_dtype=tl.int32)
        x += TILE_DEPTH
        weight += TILE_DEPTH
    values = sums.to(tl.float32) * tl.load(x_scale + read_row)[:, None] * tl.load(weight_scale + read_column)[None, :]
    if bias is not None:
        values += tl.load(bias + read_column).to(tl.float32)[None, :]
    inside = (row < rows)[:, None] & (column < COLUMNS)[None, :]
    tl.store(out + row[:, None].to(tl.int64) * COLUMNS + column[None, :], values.to(out.dtype.element_ty), inside)


def multiplied(
    x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype, tiles: Tiles
) -> Tensor:
    """x is (rows, depth) and the weight (columns, depth), each dense and with an fp32 scale for each of its rows."""
    (rows, depth), columns = x.shape, weight.shape[0]
    out = torch.empty((rows, columns), dtype=dtype, device=x.device)
    start(
        _multiply, -(-rows // tiles.rows) * -(-columns // tiles.columns),
        x, weight, x_scale, scale, bias, out, rows, columns, depth, *tiles[:3], ROW_TILES_IN_A_GROUP,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out
