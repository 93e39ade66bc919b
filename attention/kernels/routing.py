"""Kernels that summarise a head's regrouped keys, and list the tiles that each block of queries computes."""

import triton
import triton.language as tl

from ..sparsity import budgets
from .packing import HIDING_BIAS, INTERPRETED, LOG2_E, load_bias, load_rows

GROUP, LOG2_GROUP = tl.constexpr(32), tl.constexpr(5.0)  # Keys in a summary: a quarter less error than with 128.
TILES_AT_ONCE = tl.constexpr(64)
# A tile's facts: the mean square of its keys' and its values' distance from their summaries, and whether it has a bias.
K_SPREAD, V_SPREAD, HAS_BIAS, FACTS = (tl.constexpr(place) for place in range(4))
WORDS, LEVEL = tl.constexpr(budgets.WORDS), tl.constexpr(budgets.LEVEL)
SIGNALS = tl.constexpr(8)  # Estimates of a head's signal, each from some of its audited rows.
LEAST_SKIPPED = tl.constexpr(0.125)  # A block that can spare fewer of its tiles keeps all.
NEVER = tl.constexpr(0x7F800000)  # The risk of a tile that must be computed, as bits: infinity.


@triton.jit
def for_product(x):
    if INTERPRETED:  # It has no bf16 arithmetic.
        return x.to(tl.float32)
    elif x.dtype == tl.float32:
        return x.to(tl.bfloat16)
    else:
        return x


@triton.jit
def summarise(group, summary):
    """Stores the group's mean. Returns it, and for each channel the sum of the squares of what it misses."""
    mean = tl.sum(group.to(tl.float32) * (1.0 / GROUP), 0)
    tl.store(summary + tl.arange(0, group.shape[1]), mean.to(summary.dtype.element_ty))
    missed = group.to(tl.float32) - mean[None, :]
    return mean, tl.sum(missed * missed, 0)


@triton.jit(
    do_not_specialize=["mask_batch", "mask_head", "heads", "length", "packed_length"],
    do_not_specialize_on_alignment=["mask"],
)
def route_summaries(
    k, k_batch, k_token, k_head, k_channel, v, v_batch, v_token, v_head, v_channel,
    mask, mask_batch, mask_head, mask_key, order, k_summaries, v_summaries, biases, means, facts,
    heads, length, packed_length, HEAD_DIM: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One tile. It also writes the mask in the new order, in which the summaries of a biased tile are hidden."""
    tile, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(length, KEYS)
    slice_index, first_group = tile // tiles, tl.program_id(0) % tiles * (KEYS // GROUP)
    if mask is not None:
        mask += slice_index // heads * mask_batch + slice_index % heads * mask_head
    biases += slice_index * packed_length
    mean, k_spread, v_spread = tl.zeros([DIM], tl.float32), tl.zeros([DIM], tl.float32), tl.zeros([DIM], tl.float32)
    biased = tl.zeros([GROUP], tl.float32)
    for group in range(KEYS // GROUP):
        slots = (first_group + group) * GROUP + tl.arange(0, GROUP)
        rows = tl.load(order + slice_index * length + slots, mask=slots < length, other=length)
        bias = tl.zeros([GROUP], tl.float32)
        if mask is not None:
            bias = load_bias(mask + rows.to(tl.int64) * mask_key, slots < length)
            rows = tl.where(bias > HIDING_BIAS, rows, length)  # Padding can hold anything.
        bias = tl.where(slots < length, bias, -float("inf"))
        tl.store(biases + slots, bias * (1.0 / LOG2_E))
        biased = tl.where(bias != 0, 1.0, biased)
        place = (tile * (KEYS // GROUP) + group) * DIM
        keys = load_rows(k, k_batch, k_token, k_head, k_channel, slice_index, heads, rows, length, HEAD_DIM, DIM)
        values = load_rows(v, v_batch, v_token, v_head, v_channel, slice_index, heads, rows, length, HEAD_DIM, DIM)
        k_mean, k_missed = summarise(keys, k_summaries + place)
        _, v_missed = summarise(values, v_summaries + place)
        mean, k_spread, v_spread = mean + k_mean * (GROUP / KEYS), k_spread + k_missed, v_spread + v_missed
    has_bias, groups = tl.max(biased), first_group + tl.arange(0, KEYS // GROUP)
    tl.store(biases + tiles * KEYS + groups, tl.where(has_bias != 0, -float("inf"), 0.0))
    tl.store(means + tile * DIM + tl.arange(0, DIM), mean.to(means.dtype.element_ty))
    tl.store(facts + tile * FACTS + K_SPREAD, tl.sum(k_spread) * (1.0 / KEYS))
    tl.store(facts + tile * FACTS + V_SPREAD, tl.sum(v_spread) * (1.0 / KEYS))
    tl.store(facts + tile * FACTS + HAS_BIAS, has_bias)


@triton.jit(do_not_specialize=["heads", "group", "length"])
def route_masses(
    q, q_batch, q_token, q_head, q_channel, order, means, facts, masses, log2_scale, peak, heads, group, length,
    HEAD_DIM: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """For a strip of queries and each tile: the sum of the squares of its share of a row's mass, times the row's size.

    It is infinite if some row has more than `peak` of its mass there. A tile is judged by its mean key, and a biased
    one counts for nothing, which overstates the others.
    """
    strips, tiles = tl.cdiv(length, STRIP), tl.cdiv(length, KEYS)
    slice_index, slots = tl.program_id(0) // strips, tl.program_id(0) % strips * STRIP + tl.arange(0, STRIP)
    kv_slice = (slice_index // group).to(tl.int64)
    rows = tl.load(order + kv_slice * length + slots, mask=slots < length, other=length)
    queries = load_rows(q, q_batch, q_token, q_head, q_channel, slice_index, heads, rows, length, HEAD_DIM, DIM)
    size = tl.sum(queries.to(tl.float32) * queries.to(tl.float32), 1)
    size *= (log2_scale / LOG2_E) * (log2_scale / LOG2_E) / HEAD_DIM
    queries = for_product(queries)
    means += kv_slice * tiles * DIM + tl.arange(0, DIM)[None, :]
    facts += kv_slice * tiles * FACTS
    # The further a row's scores stray from a tile's mean, the less the means say, and the flatter its mass is taken.
    # Otherwise a sharp head leaves out, at any budget, tiles that hold a row's strongest key.
    sampled = (tl.arange(0, 32) * (tiles - 1) // 32 + 1) % tiles  # The first holds the outliers.
    usual_spread = tl.sum(tl.load(facts + sampled * FACTS + K_SPREAD)) * (1.0 / 32)
    scale = log2_scale * tl.math.rsqrt(size * (2.0 * usual_spread) + 1.0)
    facts += HAS_BIAS
    top, total = tl.full([STRIP], -1e30, tl.float32), tl.zeros([STRIP], tl.float32)
    for first in tl.range(0, tiles, TILES_AT_ONCE):
        some = first + tl.arange(0, TILES_AT_ONCE)
        keys = for_product(tl.load(means + some[:, None] * DIM, mask=some[:, None] < tiles, other=0.0))
        hidden = tl.load(facts + some * FACTS, mask=some < tiles, other=1.0) * -1e30
        scores = tl.dot(queries, keys.T) * scale[:, None] + hidden[None, :]
        new_top = tl.maximum(top, tl.max(scores, 1))
        total = total * tl.math.exp2(top - new_top) + tl.sum(tl.math.exp2(scores - new_top[:, None]), 1)
        top = new_top
    log_sum = tl.where(slots < length, top + tl.math.log2(total), float("inf"))
    masses += tl.program_id(0).to(tl.int64) * tiles
    for first in tl.range(0, tiles, TILES_AT_ONCE):
        some = first + tl.arange(0, TILES_AT_ONCE)
        keys = for_product(tl.load(means + some[:, None] * DIM, mask=some[:, None] < tiles, other=0.0))
        # Transposed, so that each thread sums its own elements.
        shares = tl.math.exp2(tl.dot(keys, queries.T) * scale[None, :] - log_sum[None, :])
        squares = tl.where(shares > peak, float("inf"), shares * shares * size[None, :])
        tl.store(masses + some, tl.sum(squares, 1), mask=some < tiles)


@triton.jit(
    do_not_specialize=["heads", "group", "length", "exact", "width", "state_batch"],
    do_not_specialize_on_alignment=["state"],
)
def route_lists(
    masses, facts, signals, state, state_batch, lists, counts, turns, summary_biases, first_budget, forced_share,
    heads, group, length, exact, width,
    KEYS: tl.constexpr, ROWS: tl.constexpr, STRIP: tl.constexpr, MOST_TILES: tl.constexpr,
):  # fmt: skip
    """One block of queries leaves out its tiles of least risk, until their risks add up to the head's budget.

    A tile's risk is its share of the mass, times how far its scores and its values stray from their summaries.
    """
    block, blocks, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(length, ROWS), tl.cdiv(length, KEYS)
    slice_index, start = block // blocks, tl.program_id(0) % blocks * ROWS
    every = tl.arange(0, MOST_TILES)
    inside = every < tiles
    mass, strips = tl.zeros([MOST_TILES], tl.float32), tl.cdiv(length, STRIP)
    for strip in range(start // STRIP, tl.minimum((start + ROWS) // STRIP, strips)):
        mass += tl.load(masses + (slice_index * strips + strip) * tiles + every, inside, 0.0)
    mass /= tl.minimum(length - start, ROWS)
    signal = tl.sum(tl.load(signals + slice_index * SIGNALS + tl.arange(0, SIGNALS))) * (1.0 / SIGNALS)
    facts += (slice_index // group * tiles + every) * FACTS
    value_spread = tl.load(facts + V_SPREAD, inside, 0.0) / (signal + 1e-30)
    # A wrong weight is an error even where the values of a group are all alike.
    risk = tl.sqrt(mass * tl.load(facts + K_SPREAD, inside, 0.0) * (value_spread + 0.25))
    is_own = (every * KEYS < start + ROWS) & ((every + 1) * KEYS > start)
    needed = (
        is_own | (every * KEYS < tl.where(start < exact, length, exact)) | (tl.load(facts + HAS_BIAS, inside, 1.0) != 0)
    )
    bits = tl.where(needed, NEVER, risk.to(tl.int32, bitcast=True) & 0x7FFFFFFF)

    level = tl.load(state + slice_index // heads * state_batch + slice_index % heads * WORDS + LEVEL)
    budget = tl.where(forced_share > 0, (1.0 - forced_share) * tiles, tl.math.exp2(level) * first_budget)
    cost = tl.where(bits >= NEVER, 0.0, tl.where(forced_share > 0, 1.0, risk))
    threshold = 0
    for bit in tl.range(30, 10, -1):
        higher = threshold | (1 << bit)
        threshold = tl.where(tl.sum(tl.where(bits < higher, cost, 0.0)) <= budget, higher, threshold)
    threshold = tl.minimum(threshold, NEVER)
    skipped = bits < tl.where(tl.sum((bits < threshold).to(tl.float32)) < tiles * LEAST_SKIPPED, 0, threshold)

    summary_tiles = width - tiles
    summaries = tl.where(tl.max(skipped.to(tl.int32)) != 0, summary_tiles, 0)
    kept = (inside & ~skipped).to(tl.int32)
    lists += block * width
    tl.store(lists + every, tiles + every, mask=every < summaries)
    tl.store(lists + summaries + tl.cumsum(kept, 0) - kept, every, mask=kept != 0)
    count = summaries + tl.sum(kept)
    tl.store(counts + block, count)
    # Long lists start first, and within a class the heads stay together, for the cache.
    tl.store(turns + block, ((2 * count < tiles).to(tl.int8) + (4 * count < tiles).to(tl.int8)))
    groups = every[:, None] * (KEYS // GROUP) + tl.arange(0, KEYS // GROUP)[None, :]
    weights = tl.where(skipped, LOG2_GROUP, -float("inf"))[:, None]
    tl.store(summary_biases + block * summary_tiles * KEYS + groups, weights, mask=groups < summary_tiles * KEYS)
