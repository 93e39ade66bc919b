"""Kernels that turn Q, K and V of any strides into dense, zero-padded, quantised tiles.

A "slice" is one head of one batch entry. Sums run in a fixed order, so results repeat bit for bit.
"""

import os

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")
# A key tile's metadata: its two scales (V's is 0 for zeros), whether any key has a bias, and each key's bias.
# With INT8 values each key's level follows: the logarithm of what its value was divided by.
K_SCALE, V_SCALE, IS_BIASED, KEY_BIASES = (tl.constexpr(place) for place in (0, 1, 2, 4))
CENTRE_ROWS = tl.constexpr(64)  # The fewest that Hopper's matrix unit takes.
FEW_KEYS = tl.constexpr(1024)  # Prompts are no longer. Among more keys, one exact tile would hardly lower the error.
UNEVEN = tl.constexpr(1 / 3)  # A tile is, if one key's value is below this share of the largest key's.
SMALLEST_RELATIVE = tl.constexpr(2.0**-40)
LOG2_E = tl.constexpr(1.4426950408889634)
# A dtype's most negative value would overflow in base 2. SDPA treats it as finite, and so do we.
LOWEST_BIAS = tl.constexpr(-1e29)
HIDING_BIAS = tl.constexpr(-9e4)  # Down here a key counts as padding: fp16's most negative value, in base 2.
WIDEST_ROTATION = tl.constexpr(128)  # A wider matrix does not fit a GeForce card's shared memory.
# Added to every scale. Unlike a maximum, a sum keeps a NaN, and bad input must not look finite.
SCALE_FLOOR = tl.constexpr(1e-35)
# Adding 1.5 * 2**23 leaves the rounded integer in the low bits, at four times the rate of a conversion.
ROUNDER, ROUNDER_BITS = tl.constexpr(12582912.0), tl.constexpr(0x4B400000)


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
def load_slots(
    x, batch_stride, token_stride, head_stride, channel_stride, slice_index, heads, slots, length,
    summaries, order, tokens, groups, HEAD_DIM: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """With an `order`, a slice's slots hold its tokens in that order, and from the next whole tile on its summaries."""
    if order is None:
        return load_rows(
            x, batch_stride, token_stride, head_stride, channel_stride, slice_index, heads, slots, length, HEAD_DIM, DIM
        )
    else:
        slice_index, group = slice_index.to(tl.int64), slots - tl.cdiv(tokens, KEYS) * KEYS
        rows = tl.load(order + slice_index * tokens + slots, mask=slots < tokens, other=0).to(tl.int64)
        x += slice_index // heads * batch_stride + slice_index % heads * head_stride
        starts = tl.where(group < 0, x + rows * token_stride, summaries + (slice_index * groups + group) * DIM)
        inside, channels = (slots < tokens) | ((group >= 0) & (group < groups)), tl.arange(0, DIM)[None, :]
        return tl.load(starts[:, None] + channels, mask=inside[:, None] & (channels < HEAD_DIM), other=0.0)


@triton.jit
def load_rotation(rotation, DIM: tl.constexpr):
    width: tl.constexpr = DIM if DIM < WIDEST_ROTATION else WIDEST_ROTATION
    signs = tl.load(rotation + tl.arange(0, width)[:, None] * width + tl.arange(0, width)[None, :])
    if INTERPRETED:  # It has no bf16 arithmetic.
        signs = signs.to(tl.float32)
    return signs


@triton.jit
def rotate(tile, signs):
    """Spreads outlier channels. Done to Q and K, it multiplies scores by its width, which K's scale undoes."""
    pieces = tile.to(signs.dtype).reshape(tile.numel // signs.shape[0], signs.shape[0])
    return tl.dot(pieces, signs).reshape(tile.shape[0], tile.shape[1])


@triton.jit
def to_int8(x):
    return (x + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def to_fp8(x):
    if INTERPRETED:  # Its own conversion has twice a card's error, so round here and keep fp16.
        binade = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        shift = tl.maximum(binade, 2.0**-6) * (1.5 * 2.0**20)
        return ((x + shift) - shift).to(tl.float16)
    else:
        return x.to(tl.float8e4nv)


@triton.jit
def largest_magnitude(x, AXIS: tl.constexpr):
    """Compared as integers, among which NaN is the largest: bad input must not come out finite."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS).to(tl.float32, bitcast=True)


@triton.jit
def load_bias(pointers, inside):
    """A mask's entries, as what they add to base-2 scores."""
    entries = tl.load(pointers, mask=inside, other=0)
    if entries.dtype.is_floating():
        entries = entries.to(tl.float32)
        return tl.where((entries < LOWEST_BIAS) & (entries > -float("inf")), LOWEST_BIAS, entries) * LOG2_E
    else:
        return tl.where(entries != 0, 0.0, -float("inf"))


@triton.jit(
    do_not_specialize=["mask_batch", "mask_head", "heads", "length", "tokens", "groups"],
    do_not_specialize_on_alignment=["mask"],
)
def pack_keys_and_values(
    k, k_batch, k_token, k_head, k_channel, v, v_batch, v_token, v_head, v_channel,
    mask, mask_batch, mask_head, mask_key, packed_k, packed_v, metadata, centres, rotation, channel_scales,
    heads, length, order, k_summaries, v_summaries, tokens, groups,
    HEAD_DIM: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr, FP8: tl.constexpr,
    TRANSPOSED: tl.constexpr, LARGEST_VALUE: tl.constexpr,
):  # fmt: skip
    """One pass. Even jobs pack a tile of K: centred, rotated, INT8. Odd ones a tile of V: INT8, FP8 or fp16."""
    job = tl.program_id(0)
    tile = job // 2
    slice_index, start = tile // tl.cdiv(length, KEYS), tile % tl.cdiv(length, KEYS) * KEYS
    slots, channels = tl.arange(0, KEYS), tl.arange(0, DIM)
    tile_info = metadata + tile.to(tl.int64) * (KEY_BIASES + (KEYS if channel_scales is None else 2 * KEYS))
    place = tile.to(tl.int64) * (KEYS * DIM)
    if mask is not None:
        mask += (slice_index // heads).to(tl.int64) * mask_batch + (slice_index % heads).to(tl.int64) * mask_head
    sampled = (tl.arange(0, CENTRE_ROWS).to(tl.int64) * length // CENTRE_ROWS).to(tl.int32)
    if job % 2 == 0:
        # Softmax ignores any shift of K, so the mean of a sample will do, and saves a pass over K.
        sample = load_slots(
            k, k_batch, k_token, k_head, k_channel, slice_index, heads, sampled, length,
            k_summaries, order, tokens, groups, HEAD_DIM, DIM, KEYS,
        )  # fmt: skip
        weights = tl.full([CENTRE_ROWS], 1.0 / CENTRE_ROWS, tl.float32)
        if mask is not None:  # Padding can hold anything, so it sets neither the centre nor a scale.
            seen = (load_bias(mask + sampled.to(tl.int64) * mask_key, sampled < length) > HIDING_BIAS).to(tl.float32)
            sample = sample.to(tl.float32) * seen[:, None]
            weights = seen / tl.maximum(tl.sum(seen), 1.0)
        centre = tl.sum(sample.to(tl.float32) * weights[:, None], 0)
        if centres is not None:
            # Triton 3.9's interpreter cannot spread a scalar mask by itself.
            tl.store(centres + slice_index.to(tl.int64) * DIM + channels, centre, mask=channels * 0 + start == 0)
        signs = load_rotation(rotation, DIM)
        rotated_centre = tl.sum(rotate(sample, signs) * weights[:, None], 0)
        rows = tl.minimum(start + slots, length - 1)  # Copies of the last key leave the scale as it is.
        keys = load_slots(
            k, k_batch, k_token, k_head, k_channel, slice_index, heads, rows, length,
            k_summaries, order, tokens, groups, HEAD_DIM, DIM, KEYS,
        )  # fmt: skip
        if mask is not None:
            shown = (load_bias(mask + rows.to(tl.int64) * mask_key, rows < length) > HIDING_BIAS).to(tl.float32)
            keys = keys.to(tl.float32) * shown[:, None]
        if k.dtype.element_ty == tl.float32:  # The rotation rounds them to 16 bits, which the centre would use up.
            rotated = rotate(keys - centre[None, :], signs)
        else:  # Centred first, they would be rounded a second time: 1.3% error with outlier channels, not 0.9%.
            rotated = rotate(keys, signs) - rotated_centre[None, :]
        if mask is not None:
            rotated *= shown[:, None]
        k_scale = largest_magnitude(rotated, None) / 127.0 + SCALE_FLOOR
        tl.store(tile_info + K_SCALE, k_scale / signs.shape[0])
        tl.store(packed_k + place + slots[:, None] * DIM + channels[None, :], to_int8(rotated * (1.0 / k_scale)))
    else:
        rows = start + slots
        bias = tl.zeros([KEYS], tl.float32)
        if mask is not None:
            bias = load_bias(mask + rows.to(tl.int64) * mask_key, rows < length)
        bias = tl.where(rows < length, bias, -float("inf"))
        tl.store(tile_info + KEY_BIASES + slots, bias)
        is_biased = tl.max((bias != 0).to(tl.float32))
        if FP8:  # A biased tile takes true exponentials. Among few keys one such tile is a large share of the sum.
            is_biased = tl.where((start == 0) & (length <= FEW_KEYS), 1.0, is_biased)

        if FP8 or channel_scales is not None:  # Keys in the order in which the kernels leave 8-bit probabilities.
            rows = start + ((slots & ~14) | ((slots & 2) << 2) | ((slots & 12) >> 1))
        values = load_slots(
            v, v_batch, v_token, v_head, v_channel, slice_index, heads, rows, length,
            v_summaries, order, tokens, groups, HEAD_DIM, DIM, KEYS,
        )  # fmt: skip
        values = values.to(tl.float32)
        if mask is not None:  # Hidden values would set the scale of those that are seen.
            own_bias = load_bias(mask + rows.to(tl.int64) * mask_key, rows < length)
            counts = (own_bias > -float("inf")) & (own_bias >= tl.max(bias) + HIDING_BIAS / 2)
            values *= counts.to(tl.float32)[:, None]
        if channel_scales is not None:  # A channel far above the average would use up INT8's range.
            some = load_slots(
                v, v_batch, v_token, v_head, v_channel, slice_index, heads, sampled, length,
                v_summaries, order, tokens, groups, HEAD_DIM, DIM, KEYS,
            )  # fmt: skip
            shares = tl.full([CENTRE_ROWS], 1.0 / CENTRE_ROWS, tl.float32)
            if mask is not None:
                shares *= load_bias(mask + sampled.to(tl.int64) * mask_key, sampled < length) > HIDING_BIAS
            sizes = tl.sum(tl.abs(some.to(tl.float32)) * shares[:, None], 0)
            sizes = tl.maximum(sizes / (tl.sum(sizes * (1.0 / HEAD_DIM)) + SCALE_FLOOR), 1.0)
            tl.store(channel_scales + slice_index.to(tl.int64) * DIM + channels, sizes, mask=channels * 0 + start == 0)
            values *= (1.0 / sizes)[None, :]
            # 8 bits cannot hold the others beside a sink with a small value, or beside one huge value. So in an uneven
            # tile each key's size moves from its value to its probability.
            key_sizes = largest_magnitude(values, 1)
            relative = key_sizes / (tl.max(key_sizes) + SCALE_FLOOR)
            is_uneven = tl.min(tl.where(rows < length, relative, 1.0)) < UNEVEN
            relative = tl.where(is_uneven, tl.maximum(relative, SMALLEST_RELATIVE), 1.0)
            tl.store(tile_info + KEY_BIASES + KEYS + (rows - start), tl.math.log2(relative))
            values *= (1.0 / relative)[:, None]
            is_biased = tl.where(is_uneven, 1.0, is_biased)
        tl.store(tile_info + IS_BIASED, is_biased)
        largest = largest_magnitude(values, None)
        v_scale = largest / LARGEST_VALUE + SCALE_FLOOR
        tl.store(tile_info + V_SCALE, tl.where(largest == 0, 0.0, v_scale))
        scaled = values * (1.0 / v_scale)
        if channel_scales is not None:
            narrow = to_int8(scaled + 128.0).to(tl.uint8, bitcast=True)
        elif FP8:
            narrow = to_fp8(scaled)
        else:
            narrow = scaled.to(tl.float16)
        if TRANSPOSED:  # An 8-bit product needs the summed axis dense.
            tl.store(packed_v + place + channels[None, :] * KEYS + slots[:, None], narrow)
        else:
            tl.store(packed_v + place + slots[:, None] * DIM + channels[None, :], narrow)


@triton.jit(do_not_specialize=["heads", "group", "length"])
def pack_queries(
    q, q_batch, q_token, q_head, q_channel, centres, rotation, packed_q, q_scales, mean_scores,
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
        centre = tl.load(centres + slice_index // group * DIM + channels)
        tl.store(mean_scores + tile * ROWS + slots, tl.sum(queries.to(tl.float32) * centre[None, :], 1) * log2_scale)
    queries = rotate(queries, load_rotation(rotation, DIM)) * log2_scale
    q_scale = largest_magnitude(queries, 1) / 127.0 + SCALE_FLOOR
    tl.store(q_scales + tile * ROWS + slots, q_scale)
    packed_q += tile * ROWS * DIM + slots[:, None] * DIM + channels[None, :]
    tl.store(packed_q, to_int8(queries * (1.0 / q_scale)[:, None]))
