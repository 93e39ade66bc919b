"""The portable kernel for lists of tiles: INT8 QK and fp16 PV. It serves where neither faster kernel does."""

import triton
import triton.language as tl

from .forward import LOWEST_MAX, load_tile
from .packing import (
    K_SCALE,
    KEY_BIASES,
    SCALE_FLOOR,
    V_SCALE,
    largest_magnitude,
    load_rotation,
    load_rows,
    rotate,
    to_int8,
)


@triton.jit(
    do_not_specialize=["first_summary", "width", "heads", "group", "length"], do_not_specialize_on_alignment=["alarm"]
)
def attend_listed(
    q, q_batch, q_token, q_head, q_channel, packed_k, packed_v, metadata, rotation, out, out_batch, out_token, alarm,
    lists, counts, order, first_summary, summary_biases, blocks, width, log2_scale, heads, group, length,
    HEAD_DIM: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    block = tl.load(blocks + tl.program_id(0)).to(tl.int64)
    count = tl.load(counts + block)
    if count > 0:
        slice_index, slots = block // tl.cdiv(length, ROWS), block % tl.cdiv(length, ROWS) * ROWS + tl.arange(0, ROWS)
        rows = tl.load(order + slice_index * length + slots, mask=slots < length, other=length)
        queries = load_rows(q, q_batch, q_token, q_head, q_channel, slice_index, heads, rows, length, HEAD_DIM, DIM)
        queries = rotate(queries, load_rotation(rotation, DIM)) * log2_scale
        q_scale = largest_magnitude(queries, 1) / 127.0 + SCALE_FLOOR
        queries = to_int8(queries * (1.0 / q_scale)[:, None])

        acc = tl.zeros([ROWS, DIM], tl.float32)
        row_sum, max_score = tl.zeros([ROWS], tl.float32), tl.full([ROWS], LOWEST_MAX, tl.float32)
        for index in range(count):
            number = tl.load(lists + block * width + index)
            tile = slice_index // group * width + number
            tile_info = metadata + tile * (KEY_BIASES + KEYS)
            for_summaries = summary_biases + (block * (width - first_summary) + number - first_summary) * KEYS
            bias = tl.load(tl.where(number < first_summary, tile_info + KEY_BIASES, for_summaries) + tl.arange(0, KEYS))
            scores = tl.dot(queries, load_tile(packed_k, tile, KEYS, DIM, False).T, out_dtype=tl.int32).to(tl.float32)
            scores = scores * (q_scale * tl.load(tile_info + K_SCALE))[:, None] + bias[None, :]
            new_max = tl.maximum(max_score, tl.max(scores, 1))
            p, decay = tl.math.exp2(scores - new_max[:, None]), tl.math.exp2(max_score - new_max)
            product = tl.dot(p.to(tl.float16), load_tile(packed_v, tile, KEYS, DIM, False))
            acc = acc * decay[:, None] + product * tl.load(tile_info + V_SCALE)
            row_sum, max_score = row_sum * decay + tl.sum(p, 1), new_max

        # A row that sees no key gives zeros, as in SDPA.
        result = (acc / tl.where(row_sum == 0, 1.0, row_sum)[:, None]).to(out.dtype.element_ty)
        channels = tl.arange(0, DIM)[None, :]
        places = slice_index // heads * out_batch + slice_index % heads * HEAD_DIM + rows.to(tl.int64) * out_token
        tl.store(out + places[:, None] + channels, result, mask=(rows[:, None] < length) & (channels < HEAD_DIM))
        row_is_bad = tl.sum(result.to(tl.float32) * 0.0, 1) != 0
        tl.store(alarm + rows * 0, 1, mask=row_is_bad & (rows < length))
