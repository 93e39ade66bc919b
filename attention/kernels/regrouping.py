"""Kernels that order a head's tokens so that neighbours have similar keys.

Each step splits runs of the order in two at an exact size: a score for each token falls in one of a few bins, and the
bins' counts give each token its new place. No score, not even NaN, can make the result anything but a permutation.
"""

import triton
import triton.language as tl

from .packing import load_rows, to_int8

BINS = tl.constexpr(64)
SAMPLE = tl.constexpr(64)  # Tokens that stand for a head.
PIECE = tl.constexpr(512)  # The most tokens that one program scores or moves.
CHUNK = tl.constexpr(64)
TINY = tl.constexpr(1e-30)


@triton.jit
def spread_over(length, phase, COUNT: tl.constexpr):
    """One place in each of COUNT equal parts. At even steps they would all fall in one column of a picture."""
    parts = tl.arange(0, COUNT).to(tl.int64)
    jitter = ((parts + 1) * (parts + 2 * phase + 1) * 40503 >> 3) % tl.maximum(length // COUNT, 1)
    return (parts * length // COUNT + jitter).to(tl.int32)


@triton.jit
def as_bin(x):
    return tl.minimum(tl.maximum(x.to(tl.int32), 0), BINS - 1)


@triton.jit
def normalised(x, centre, gain):
    return tl.minimum(tl.maximum((x.to(tl.float32) - centre[None, :]) * gain, -1000.0), 1000.0).to(tl.float16)


@triton.jit
def squared_norms(x):
    return tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)


@triton.jit
def log_distance_to_nearest(x, rows, landmarks, landmark_rows):
    distances = squared_norms(landmarks)[None, :] - 2.0 * tl.dot(x, landmarks.T)
    nearest = tl.min(tl.where(rows[:, None] == landmark_rows[None, :], float("inf"), distances), 1)
    return tl.math.log2(tl.maximum(nearest + squared_norms(x), 1e-4))


@triton.jit
def novelty(
    x, x_batch, x_token, x_head, x_channel, slice_index, heads, start, first, end, features,
    HEAD_DIM: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """For a piece: how much further than is usual each token lies from the nearest of a sample, as a logarithm."""
    sampled = first + spread_over(end - first, 0, SAMPLE)
    sample = load_rows(x, x_batch, x_token, x_head, x_channel, slice_index, heads, sampled, end, HEAD_DIM, DIM)
    centre = tl.sum(sample.to(tl.float32) * (1.0 / SAMPLE), 0)
    gain = 1.0 / (tl.sum(tl.max(tl.abs(sample.to(tl.float32) - centre[None, :]), 1) * (1.0 / SAMPLE)) + TINY)
    landmarks = normalised(sample, centre, gain)
    usual = tl.sum(log_distance_to_nearest(landmarks, sampled, landmarks, sampled)) * (1.0 / SAMPLE)
    result = tl.zeros([PIECE // CHUNK, CHUNK], tl.float32)
    for chunk in tl.range(PIECE // CHUNK, num_stages=1):
        rows = start + chunk * CHUNK + tl.arange(0, CHUNK)
        tokens = load_rows(x, x_batch, x_token, x_head, x_channel, slice_index, heads, rows, end, HEAD_DIM, DIM)
        tokens = normalised(tokens, centre, gain)
        if features is not None:
            narrow = to_int8(tl.minimum(tl.maximum(tokens.to(tl.float32) * 64.0, -127.0), 127.0))
            tl.store(features + rows[:, None] * DIM + tl.arange(0, DIM)[None, :], narrow, mask=rows[:, None] < end)
        excess = log_distance_to_nearest(tokens, rows, landmarks, sampled) - usual
        result = tl.where(tl.arange(0, PIECE // CHUNK)[:, None] == chunk, excess[None, :], result)
    return result.reshape(PIECE)


@triton.jit
def note_bins(scores, inside, bins, counts):
    """Slots past the end go in the last bin, behind every token."""
    tl.store(bins + tl.arange(0, PIECE), scores.to(tl.int8), mask=inside)
    counted = tl.histogram(tl.where(inside, scores, BINS - 1), BINS)
    tl.store(counts + tl.program_id(0).to(tl.int64) * BINS + tl.arange(0, BINS), counted)


@triton.jit(do_not_specialize=["kv_heads", "group", "length", "ends"])
def regroup_survey(
    q, q_batch, q_token, q_head, q_channel, k, k_batch, k_token, k_head, k_channel, features, bins, counts,
    kv_heads, group, length, ends, HEAD_DIM: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Bins the tokens between the ends, the most unusual queries and keys first, and keeps their keys in INT8."""
    pieces, end = tl.cdiv(length - 2 * ends, PIECE), length - ends
    slice_index, start = tl.program_id(0) // pieces, ends + tl.program_id(0) % pieces * PIECE
    place = slice_index.to(tl.int64) * length
    most = novelty(
        k, k_batch, k_token, k_head, k_channel, slice_index, kv_heads, start, ends, end, features + place * DIM,
        HEAD_DIM, DIM,
    )  # fmt: skip
    for head in range(slice_index * group, (slice_index + 1) * group):
        of_queries = novelty(
            q, q_batch, q_token, q_head, q_channel, head, kv_heads * group, start, ends, end, None,
            HEAD_DIM, DIM,
        )  # fmt: skip
        most = tl.maximum(most, of_queries)
    inside = start + tl.arange(0, PIECE) < end
    note_bins(as_bin(most * -12.0 + (BINS - 1)), inside, bins + place + ends + start, counts)


@triton.jit
def principal_direction(sample):
    """As weights for the sample's rows, with its mean and its deviation along it.

    Squaring its Gram matrix thrice makes eight power iterations.
    """
    count: tl.constexpr = sample.shape[0]
    products = tl.dot(sample, sample.T, out_dtype=tl.int32).to(tl.float32)
    means = tl.sum(products, 1) * (1.0 / count)
    gram = products - means[:, None] - (means - tl.sum(means) * (1.0 / count))[None, :]
    for _ in tl.static_range(3):
        unit = (gram * tl.math.rsqrt(tl.sum(tl.sum(gram * gram, 1)) + TINY)).to(tl.float16)
        gram = tl.dot(unit, unit)
    strongest = tl.argmax(tl.sum(gram * gram, 1), 0)
    weights = tl.sum(tl.where(tl.arange(0, count)[None, :] == strongest, gram, 0.0), 1)
    along = tl.sum(products * weights[None, :], 1)
    mean = tl.sum(along) * (1.0 / count)
    return weights, mean, tl.sqrt(tl.sum((along - mean) * (along - mean)) * (1.0 / count))


@triton.jit
def run_of(index, first, length, units, runs, unit):
    """Where a run starts, the size of its first half, and its own. Runs share out `units` of `unit` tokens."""
    run = index % runs
    start = tl.minimum(first + run * units // runs * unit, length)
    middle = tl.minimum(first + (2 * run + 1) * units // (2 * runs) * unit, length)
    end = tl.minimum(first + (run + 1) * units // runs * unit, length)
    return start, middle - start, end - start


@triton.jit
def move(order, new_order, scores, slots, size, room, totals, earlier):
    """The `room` lowest of a run go first. `totals` counts the run's bins, `earlier` those of earlier pieces."""
    every = tl.arange(0, BINS)
    edge = tl.sum((tl.cumsum(totals, 0) < room).to(tl.int32))
    room_in_edge = room - tl.sum(tl.where(every < edge, totals, 0))
    kinds = tl.where(scores < edge, 1, tl.where(scores == edge, 1 << 16, 0))
    before = tl.cumsum(kinds, 0) - kinds
    equal_before = (before >> 16) + tl.sum(tl.where(every == edge, earlier, 0))
    firsts_before = (before & 0xFFFF) + tl.sum(tl.where(every < edge, earlier, 0))
    firsts_before += tl.minimum(equal_before, room_in_edge)
    goes_first = (scores < edge) | ((scores == edge) & (equal_before < room_in_edge))
    places = tl.where(goes_first, firsts_before, room + slots - firsts_before)
    tl.store(new_order + places, tl.load(order + slots, mask=slots < size), mask=slots < size)


@triton.jit(do_not_specialize=["first", "length", "units", "runs", "unit", "pieces"])
def regroup_score(
    features, order, new_order, bins, counts, first, length, units, runs, unit, pieces,
    DIM: tl.constexpr, SLOTS: tl.constexpr, MOVES: tl.constexpr, SAMPLED: tl.constexpr,
):  # fmt: skip
    """Bins a piece of a run along the run's principal direction. If the piece is the whole run, it MOVES it too."""
    index, offset = tl.program_id(0) // pieces, tl.program_id(0) % pieces * SLOTS
    start, room, size = run_of(index, first, length, units, runs, unit)
    place = (index // runs).to(tl.int64) * length
    features += place * DIM + tl.arange(0, DIM)[None, :]
    order += place + start
    sampled = tl.arange(0, SAMPLED) * size // SAMPLED
    sample = tl.load(features + tl.load(order + sampled, mask=sampled < size, other=0)[:, None] * DIM)
    weights, mean, deviation = principal_direction(sample)
    along = tl.zeros([SLOTS // SAMPLED, SAMPLED], tl.float32)
    for chunk in tl.range(SLOTS // SAMPLED):
        slots = offset + chunk * SAMPLED + tl.arange(0, SAMPLED)
        tokens = tl.load(features + tl.load(order + slots, mask=slots < size, other=0)[:, None] * DIM)
        projected = tl.sum(tl.dot(tokens, sample.T, out_dtype=tl.int32).to(tl.float32) * weights[None, :], 1)
        along = tl.where(tl.arange(0, SLOTS // SAMPLED)[:, None] == chunk, projected[None, :], along)
    scores = as_bin((along.reshape(SLOTS) - mean) / (deviation + TINY) * (BINS / 4) + BINS / 2)
    slots = offset + tl.arange(0, SLOTS)
    if MOVES:
        scores = tl.where(slots < size, scores, BINS - 1)
        totals = tl.histogram(scores, BINS)
        move(order, new_order + place + start, scores, slots, size, room, totals, tl.zeros([BINS], tl.int32))
    else:
        note_bins(scores, slots < size, bins + place + start + offset, counts)


@triton.jit(do_not_specialize=["first", "length", "units", "runs", "unit", "pieces", "fixed_room"])
def regroup_move(order, new_order, bins, counts, first, length, units, runs, unit, pieces, fixed_room):
    """Moves a piece that has been binned. A `fixed_room` other than 0 is the size of the first part."""
    index, piece = tl.program_id(0) // pieces, tl.program_id(0) % pieces
    start, room, size = run_of(index, first, length, units, runs, unit)
    place = (index // runs).to(tl.int64) * length + start
    counts += index.to(tl.int64) * pieces * BINS + tl.arange(0, BINS)[None, :]
    totals, earlier = tl.zeros([BINS], tl.int32), tl.zeros([BINS], tl.int32)
    for some in range(0, pieces, 32):
        others = (some + tl.arange(0, 32))[:, None]
        counted = tl.load(counts + others * BINS, mask=others < pieces, other=0)
        totals += tl.sum(counted, 0)
        earlier += tl.sum(tl.where(others < piece, counted, 0), 0)
    slots = piece * PIECE + tl.arange(0, PIECE)
    scores = tl.load(bins + place + slots, mask=slots < size, other=BINS - 1).to(tl.int32)
    room = tl.where(fixed_room > 0, fixed_room, room)
    move(order + place, new_order + place, scores, slots, size, room, totals, earlier)
