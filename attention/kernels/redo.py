"""A scan for NaN, and exact attention that overwrites an output if a check has failed it, or else ends at once."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ..call import Call
from .packing import INTERPRETED, load_rows
from .starter import start
from .tiles import padded_head_dim

ROWS = KEYS = 64
MOST_PROGRAMS = 512  # Enough to fill a card. Each has to start even when there is nothing to do.
SCAN_BLOCK = 8192
LOWEST_FLOAT = tl.constexpr(-3.4e38)


@triton.jit
def _product(a, b):
    if INTERPRETED:  # It has no bf16 arithmetic.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b)


@triton.jit(
    do_not_specialize=["tiles", "heads", "group", "queries", "keys"],
    do_not_specialize_on_alignment=["alarm", "error", "exact_not_finite"],
)
def redo_exactly(
    q, q_batch, q_token, q_head, q_channel, k, k_batch, k_token, k_head, k_channel,
    v, v_batch, v_token, v_head, v_channel, out, alarm, error, exact_not_finite, bound, scale,
    tiles, heads, group, queries, keys,
    HEAD_DIM: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    failed = (tl.load(alarm) != 0) | (tl.load(error) > bound)
    for tile in tl.range(tl.program_id(0), tl.where(failed, tiles, 0), tl.num_programs(0)):
        slice_index = tile // tl.cdiv(queries, ROWS)
        rows = tile % tl.cdiv(queries, ROWS) * ROWS + tl.arange(0, ROWS)
        kv_slice, kv_heads = slice_index // group, heads // group
        q_tile = load_rows(q, q_batch, q_token, q_head, q_channel, slice_index, heads, rows, queries, HEAD_DIM, DIM)
        acc = tl.zeros([ROWS, DIM], tl.float32)
        row_sum = tl.zeros([ROWS], tl.float32)
        max_score = tl.full([ROWS], LOWEST_FLOAT, tl.float32)
        for first_key in tl.range(0, keys, KEYS):
            columns = first_key + tl.arange(0, KEYS)
            k_tile = load_rows(k, k_batch, k_token, k_head, k_channel, kv_slice, kv_heads, columns, keys, HEAD_DIM, DIM)
            v_tile = load_rows(v, v_batch, v_token, v_head, v_channel, kv_slice, kv_heads, columns, keys, HEAD_DIM, DIM)
            scores = tl.where(columns[None, :] < keys, _product(q_tile, k_tile.T) * scale, -float("inf"))
            new_max = tl.maximum(max_score, tl.max(scores, 1))
            p, decay = tl.math.exp2(scores - new_max[:, None]), tl.math.exp2(max_score - new_max)
            acc = acc * decay[:, None] + _product(p.to(v_tile.dtype), v_tile)
            row_sum, max_score = row_sum * decay + tl.sum(p, 1), new_max

        result = (acc / row_sum[:, None]).to(out.dtype.element_ty)
        channels = tl.arange(0, DIM)
        places = ((slice_index // heads).to(tl.int64) * queries + rows) * heads + slice_index % heads
        inside = (rows[:, None] < queries) & (channels[None, :] < HEAD_DIM)
        tl.store(out + places[:, None] * HEAD_DIM + channels[None, :], result, mask=inside)
        row_is_bad = tl.sum(result.to(tl.float32) * 0.0, 1) != 0
        tl.store(exact_not_finite + rows * 0, 1, mask=row_is_bad & (rows < queries))


def redo_if_failed(
    call: Call, out: Tensor, alarm: Tensor, error: Tensor, bound: float, exact_not_finite: Tensor
) -> None:
    """`out` is dense NHD. It has failed if `alarm` is set or `error` is over `bound`."""
    q, k, v = call.q, call.k, call.v
    tiles = call.batch * call.heads * math.ceil(call.queries / ROWS)
    start(
        redo_exactly, min(tiles, MOST_PROGRAMS),
        q, *q.stride(), k, *k.stride(), v, *v.stride(), out, alarm, error, exact_not_finite, bound,
        call.scale * math.log2(math.e), tiles, call.heads, call.group, call.queries, call.keys,
        call.head_dim, padded_head_dim(call.head_dim), ROWS, KEYS, num_warps=4, num_stages=2,
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["alarm"])
def _scan(x, alarm, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    zeros = tl.load(x + offsets, mask=offsets < count, other=0.0).to(tl.float32) * 0.0
    tl.store(alarm, 1, mask=tl.sum(zeros) != 0)


def flag_non_finite(x: Tensor, alarm: Tensor) -> None:
    """`x` is dense."""
    start(_scan, -(-x.numel() // SCAN_BLOCK), x, alarm, x.numel(), SCAN_BLOCK, num_warps=8)
