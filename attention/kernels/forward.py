"""The portable attention kernel over packed tiles: INT8 QK, an online softmax in base 2, FP8 or fp16 PV."""

import math

import triton
import triton.language as tl

from .packing import K_SCALE, KEY_BIASES, LOG2_E, V_SCALE, load_bias, to_fp8

NO_MASK, KEY_MASK, FULL_MASK = (tl.constexpr(kind) for kind in range(3))
# Probabilities are relative to `max_score`. With fp16 that is the row's highest score so far. With FP8 it is
# the tile's own highest, which becomes exactly 448, the largest in e4m3; unless the sum so far, which is kept in
# the same units, would then pass 2**FP8_DEPTH.
FP8_HEADROOM, FP8_DEPTH = tl.constexpr(math.log2(448)), tl.constexpr(24.0)
LOWEST_MAX = tl.constexpr(-1e30)
HIGHEST_FP8_MAX = tl.constexpr(2.0**20)  # Beyond it a maximum is so coarse that probabilities pass 448.


@triton.jit
def load_tile(packed, tile, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TMA: tl.constexpr):
    if TMA:
        return packed.load([tile * HEIGHT, 0])
    else:
        offsets = tl.arange(0, HEIGHT)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
        return tl.load(packed + tile.to(tl.int64) * (HEIGHT * WIDTH) + offsets)


@triton.jit
def attend_tile(
    acc, acc_scale, row_sum, max_score, q, q_scale, packed_k, packed_v, metadata, first_tile, index,
    mask, mask_row, mask_key, rows, queries, keys,
    DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, FP8: tl.constexpr, TMA: tl.constexpr,
    HALF_ACCUMULATOR: tl.constexpr, MASK: tl.constexpr, CAUSAL: tl.constexpr, EDGE: tl.constexpr,
):  # fmt: skip
    tile = first_tile + index
    scores = tl.dot(q, load_tile(packed_k, tile, KEYS, DIM, TMA).T, out_dtype=tl.int32).to(tl.float32)
    metadata += tile.to(tl.int64) * (KEY_BIASES + KEYS)
    scale = q_scale * tl.load(metadata + K_SCALE)
    headroom: tl.constexpr = FP8_HEADROOM if FP8 else 0.0
    floor = max_score
    if FP8:
        floor = tl.maximum(max_score + (tl.math.log2(row_sum) - FP8_DEPTH), LOWEST_MAX)
    if MASK == NO_MASK and not EDGE:  # One multiply-add a score.
        new_max = tl.maximum(floor, tl.max(scores, 1) * scale)
        p = tl.math.exp2(scores * scale[:, None] - (new_max - headroom)[:, None])
    else:
        columns = index * KEYS + tl.arange(0, KEYS)
        scores *= scale[:, None]
        if MASK == KEY_MASK:
            scores += tl.load(metadata + KEY_BIASES + tl.arange(0, KEYS))[None, :]
        if MASK == FULL_MASK:
            offsets = rows[:, None].to(tl.int64) * mask_row + columns[None, :].to(tl.int64) * mask_key
            scores += load_bias(mask + offsets, (rows[:, None] < queries) & (columns[None, :] < keys))
        if EDGE:
            visible = columns[None, :] < keys
            if CAUSAL:
                visible = visible & (columns[None, :] <= rows[:, None])
            scores = tl.where(visible, scores, -float("inf"))
        new_max = tl.maximum(floor, tl.max(scores, 1))
        p = tl.math.exp2(scores - new_max[:, None] + headroom)
    decay = tl.math.exp2(max_score - new_max)
    row_sum = row_sum * decay + tl.sum(p, 1)
    # The accumulator's scale is the latest tile's V scale, so changing it rides on the decay.
    v_scale = tl.load(metadata + V_SCALE)
    new_acc_scale = tl.where(v_scale == 0, acc_scale, v_scale)
    decay *= acc_scale / new_acc_scale
    if FP8:
        # In this key order the accumulator's registers are already the FP8 operand's.
        p8 = to_fp8(p).reshape(ROWS, KEYS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, KEYS)
        # Each tile is summed apart: the FP8 unit's own accumulator is too narrow for a whole row.
        values = load_tile(packed_v, tile, DIM, KEYS, TMA).T
        product = tl.dot(p8, values, out_dtype=tl.float16 if HALF_ACCUMULATOR else tl.float32)
        acc = acc * decay[:, None] + product.to(tl.float32)
    elif HALF_ACCUMULATOR:  # P and V are at most 1, so a tile's sum is at most KEYS.
        product = tl.dot(p.to(tl.float16), load_tile(packed_v, tile, KEYS, DIM, TMA), out_dtype=tl.float16)
        acc = acc * decay[:, None] + product.to(tl.float32)
    else:
        acc = tl.dot(p.to(tl.float16), load_tile(packed_v, tile, KEYS, DIM, TMA), acc * decay[:, None])
    return acc, new_acc_scale, row_sum, new_max


@triton.jit(
    do_not_specialize=["mask_batch", "mask_head", "mask_row", "lse_batch", "heads", "group", "queries", "keys"],
    do_not_specialize_on_alignment=["mask", "lse", "alarm"],
)
def attend_packed(
    packed_q, packed_k, packed_v, q_scales, metadata, mean_scores,
    mask, mask_batch, mask_head, mask_row, mask_key, out, out_batch, out_token, lse, lse_batch, alarm,
    heads, group, queries, keys,
    HEAD_DIM: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, FP8: tl.constexpr,
    TMA: tl.constexpr, HALF_ACCUMULATOR: tl.constexpr, MASK: tl.constexpr, CAUSAL: tl.constexpr, LSE: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    slice_index, start = tile // tl.cdiv(queries, ROWS), tile % tl.cdiv(queries, ROWS) * ROWS
    batch, head = (slice_index // heads).to(tl.int64), (slice_index % heads).to(tl.int64)
    slots, channels = tl.arange(0, ROWS), tl.arange(0, DIM)
    rows = start + slots
    first_tile = slice_index // group * tl.cdiv(keys, KEYS)
    if MASK == FULL_MASK:
        mask += batch * mask_batch + head * mask_head

    q = load_tile(packed_q, tile, ROWS, DIM, TMA)
    q_scale = tl.load(q_scales + tile.to(tl.int64) * ROWS + slots)
    acc = tl.zeros([ROWS, DIM], tl.float32)
    acc_scale = tl.full([], 1.0, tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    max_score = tl.full([ROWS], LOWEST_MAX, tl.float32)
    whole_tiles = (tl.minimum(keys, start + 1) if CAUSAL else keys) // KEYS
    all_tiles = tl.cdiv(tl.minimum(keys, start + ROWS) if CAUSAL else keys, KEYS)
    for index in tl.range(0, whole_tiles):
        acc, acc_scale, row_sum, max_score = attend_tile(
            acc, acc_scale, row_sum, max_score, q, q_scale, packed_k, packed_v, metadata, first_tile, index,
            mask, mask_row, mask_key, rows, queries, keys,
            DIM, ROWS, KEYS, FP8, TMA, HALF_ACCUMULATOR, MASK, CAUSAL, False,
        )  # fmt: skip
    for edge in tl.static_range((ROWS + KEYS - 1) // KEYS if CAUSAL else 1):
        if whole_tiles + edge < all_tiles:
            acc, acc_scale, row_sum, max_score = attend_tile(
                acc, acc_scale, row_sum, max_score, q, q_scale, packed_k, packed_v, metadata, first_tile,
                whole_tiles + edge, mask, mask_row, mask_key, rows, queries, keys,
                DIM, ROWS, KEYS, FP8, TMA, HALF_ACCUMULATOR, MASK, CAUSAL, True,
            )  # fmt: skip

    if FP8 and MASK == NO_MASK:
        row_sum = tl.where(tl.abs(max_score) > HIGHEST_FP8_MAX, float("nan"), row_sum)
    # A row that sees no key gives zeros, as in SDPA.
    result = (acc * (acc_scale / tl.where(row_sum == 0, 1.0, row_sum))[:, None]).to(out.dtype.element_ty)
    out += batch * out_batch + head * HEAD_DIM + rows[:, None].to(tl.int64) * out_token + channels[None, :]
    tl.store(out, result, mask=(rows[:, None] < queries) & (channels[None, :] < HEAD_DIM))
    row_is_bad = tl.sum(result.to(tl.float32) * 0.0, 1) != 0
    tl.store(alarm + slots * 0, 1, mask=row_is_bad & (rows < queries))
    if LSE:
        log2_sum = max_score + tl.math.log2(row_sum) - (FP8_HEADROOM if FP8 else 0.0)
        log2_sum += tl.load(mean_scores + tile.to(tl.int64) * ROWS + slots)
        tl.store(lse + batch * lse_batch + head * queries + rows, log2_sum / LOG2_E, mask=rows < queries)
