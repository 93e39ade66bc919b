"""Kernels that turn Q, K and V of any strides into dense, zero-padded, quantised tiles.

A "slice" is one head of one batch entry. Sums run in a fixed order, so results repeat bit for bit.
"""

import os

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")
SUMMARY_PARTS = tl.constexpr(2 if INTERPRETED.value else 32)  # The interpreter runs programs one by one.
WIDEST_ROTATION = tl.constexpr(128)  # A wider matrix does not fit a GeForce card's shared memory.
FP8_MAX = tl.constexpr(448.0)
# Added to every scale. Unlike a maximum, a sum keeps a NaN, and bad input must not look finite.
SCALE_FLOOR = tl.constexpr(1e-35)


@triton.jit
def load_rows(
    x, batch_stride, token_stride, head_stride, channel_stride, slice_index, heads, rows, length,
    HEAD_DIM: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    channels = tl.arange(0, DIM)
    x += (slice_index // heads).to(tl.int64) * batch_stride + (slice_index % heads).to(tl.int64) * head_stride
    offsets = rows[:, None].to(tl.int64) * token_stride + channels[None, :].to(tl.int64) * channel_stride
    return tl.load(x + offsets, mask=(rows[:, None] < length) & (channels[None, :] < HEAD_DIM), other=0.0)


@triton.jit
def rotate(tile, rotation, ROWS: tl.constexpr, DIM: tl.constexpr):
    """The same orthogonal map on Q and K keeps their products and spreads outlier channels."""
    width: tl.constexpr = DIM if DIM < WIDEST_ROTATION else WIDEST_ROTATION
    channels = tl.arange(0, width)
    signs = tl.load(rotation + channels[:, None] * width + channels[None, :])
    if INTERPRETED:  # It has no bf16 arithmetic.
        signs = signs.to(tl.float32)
    pieces = tile.to(signs.dtype).reshape(ROWS * DIM // width, width)
    return tl.dot(pieces, signs).reshape(ROWS, DIM) * width**-0.5


@triton.jit
def to_int8(x):
    return (x + tl.where(x >= 0, 0.5, -0.5)).to(tl.int8)


@triton.jit
def to_fp8(x):
    if INTERPRETED:  # Its own conversion has twice a card's error, so round here and keep fp16.
        binade = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        shift = tl.maximum(binade, 2.0**-6) * (1.5 * 2.0**20)
        return ((x + shift) - shift).to(tl.float16)
    else:
        return x.to(tl.float8e4nv)


@triton.jit(do_not_specialize=["heads", "length"])
def summarise_keys_and_values(
    k, k_batch, k_token, k_head, k_channel, v, v_batch, v_token, v_head, v_channel, parts, heads, length,
    HEAD_DIM: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Per channel, one part of K's mean and of V's largest magnitude."""
    slice_index, part = tl.program_id(0) // SUMMARY_PARTS, tl.program_id(0) % SUMMARY_PARTS
    total = tl.zeros([ROWS, DIM], tl.float32)
    largest = tl.zeros([ROWS, DIM], tl.float32)
    for start in tl.range(part * ROWS, length, SUMMARY_PARTS * ROWS):
        rows = start + tl.arange(0, ROWS)
        keys = load_rows(k, k_batch, k_token, k_head, k_channel, slice_index, heads, rows, length, HEAD_DIM, DIM)
        values = load_rows(v, v_batch, v_token, v_head, v_channel, slice_index, heads, rows, length, HEAD_DIM, DIM)
        total += keys.to(tl.float32)
        largest = tl.maximum(largest, tl.abs(values.to(tl.float32)))
    parts += tl.program_id(0).to(tl.int64) * 2 * DIM + tl.arange(0, DIM)
    tl.store(parts, tl.sum(total, 0) / length)
    tl.store(parts + DIM, tl.max(largest, 0))


@triton.jit(do_not_specialize=["heads", "length"])
def pack_keys_and_values(
    k, k_batch, k_token, k_head, k_channel, v, v_batch, v_token, v_head, v_channel,
    parts, rotation, packed_k, packed_v, k_scales, summary, heads, length,
    HEAD_DIM: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr, FP8: tl.constexpr,
):  # fmt: skip
    """K: centred, rotated, INT8 with a scale per tile. V: FP8 or fp16 with a scale per channel."""
    tile = tl.program_id(0).to(tl.int64)
    slice_index, start = tile // tl.cdiv(length, KEYS), tl.program_id(0) % tl.cdiv(length, KEYS) * KEYS
    slots, channels = tl.arange(0, KEYS), tl.arange(0, DIM)
    parts += (slice_index * SUMMARY_PARTS + tl.arange(0, SUMMARY_PARTS)[:, None]) * 2 * DIM + channels[None, :]
    k_mean = tl.sum(tl.load(parts), 0)
    v_scale = tl.max(tl.load(parts + DIM), 0) / (FP8_MAX if FP8 else 1.0) + SCALE_FLOOR
    if start == 0:
        tl.store(summary + slice_index * 2 * DIM + channels, k_mean)
        tl.store(summary + slice_index * 2 * DIM + DIM + channels, v_scale)

    rows = start + slots
    keys = load_rows(k, k_batch, k_token, k_head, k_channel, slice_index, heads, rows, length, HEAD_DIM, DIM)
    # Halved, so that the difference fits the input's dtype again.
    keys = tl.where(rows[:, None] < length, (keys.to(tl.float32) - k_mean[None, :]) * 0.5, 0.0)
    keys = rotate(keys, rotation, KEYS, DIM)
    k_scale = tl.max(tl.abs(keys)) / 127.0 + SCALE_FLOOR
    tl.store(k_scales + tile, k_scale * 2.0)
    tl.store(packed_k + tile * KEYS * DIM + slots[:, None] * DIM + channels[None, :], to_int8(keys * (1.0 / k_scale)))

    if FP8:  # Keys in the order in which `forward` leaves the probabilities.
        rows = start + ((slots & ~14) | ((slots & 2) << 2) | ((slots & 12) >> 1))
    values = load_rows(v, v_batch, v_token, v_head, v_channel, slice_index, heads, rows, length, HEAD_DIM, DIM)
    values = values.to(tl.float32) * (1.0 / v_scale)[None, :]
    packed_v += tile * KEYS * DIM
    if FP8:  # An FP8 product needs the summed axis dense.
        tl.store(packed_v + channels[None, :] * KEYS + slots[:, None], to_fp8(values))
    else:
        tl.store(packed_v + slots[:, None] * DIM + channels[None, :], values.to(tl.float16))


@triton.jit(do_not_specialize=["heads", "group", "length"])
def pack_queries(
    q, q_batch, q_token, q_head, q_channel, summary, rotation, packed_q, q_scales, mean_scores,
    log2_scale, heads, group, length,
    HEAD_DIM: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, LSE: tl.constexpr,
):  # fmt: skip
    """Q: rotated, INT8 with a scale per row, into which the softmax scale is folded."""
    tile = tl.program_id(0).to(tl.int64)
    slice_index, start = tile // tl.cdiv(length, ROWS), tl.program_id(0) % tl.cdiv(length, ROWS) * ROWS
    slots, channels = tl.arange(0, ROWS), tl.arange(0, DIM)
    rows = start + slots
    queries = load_rows(q, q_batch, q_token, q_head, q_channel, slice_index, heads, rows, length, HEAD_DIM, DIM)
    if LSE:  # What centring K took from every score of the row.
        k_mean = tl.load(summary + slice_index // group * 2 * DIM + channels)
        tl.store(mean_scores + tile * ROWS + slots, tl.sum(queries.to(tl.float32) * k_mean[None, :], 1) * log2_scale)
    queries = rotate(queries, rotation, ROWS, DIM) * log2_scale
    q_scale = tl.max(tl.abs(queries), 1) / 127.0 + SCALE_FLOOR
    tl.store(q_scales + tile * ROWS + slots, q_scale)
    packed_q += tile * ROWS * DIM + slots[:, None] * DIM + channels[None, :]
    tl.store(packed_q, to_int8(queries * (1.0 / q_scale)[:, None]))
