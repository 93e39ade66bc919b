"""Kernels that compute some rows of each head exactly, and judge a sparse result by them."""

import triton
import triton.language as tl

from ..sparsity import budgets
from .packing import load_bias, load_rows
from .regrouping import spread_over
from .routing import LEVEL, SIGNALS, WORDS, for_product

ROWS, STRIP, KEYS = tl.constexpr(budgets.AUDITED_ROWS), tl.constexpr(64), tl.constexpr(64)
SHARE, ERROR, MENDED = (tl.constexpr(x) for x in (budgets.SHARE, budgets.ERROR, budgets.MENDED))
KEPT, LIMIT, ROW_LIMIT = (tl.constexpr(x) for x in (budgets.KEPT, budgets.LIMIT, budgets.ROW_LIMIT))
LOWEST_LEVEL, LARGEST_RISE = tl.constexpr(budgets.LOWEST_LEVEL), tl.constexpr(budgets.LARGEST_RISE)
LOWEST = tl.constexpr(-3e38)


@triton.jit(do_not_specialize=["length", "phase"])
def audit_rows(rows, length, phase):
    tl.store(rows + tl.arange(0, ROWS), spread_over(length, phase, ROWS))


@triton.jit(
    do_not_specialize=["mask_batch", "mask_head", "heads", "group", "length", "parts"],
    do_not_specialize_on_alignment=["mask"],
)
def audit_parts(
    q, q_batch, q_token, q_head, q_channel, k, k_batch, k_token, k_head, k_channel,
    v, v_batch, v_token, v_head, v_channel, mask, mask_batch, mask_head, mask_key, rows, partial, log_sums,
    log2_scale, heads, group, length, parts, HEAD_DIM: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """A strip of the rows over one part of the keys, so that few rows still fill the GPU."""
    index, strip = tl.program_id(0) // (ROWS // STRIP), tl.program_id(0) % (ROWS // STRIP) * STRIP + tl.arange(0, STRIP)
    slice_index, span = index // parts, tl.cdiv(tl.cdiv(length, parts), KEYS) * KEYS
    kv_slice, kv_heads, start = slice_index // group, heads // group, index % parts * span
    chosen = tl.load(rows + strip)
    queries = load_rows(q, q_batch, q_token, q_head, q_channel, slice_index, heads, chosen, length, HEAD_DIM, DIM)
    if mask is not None:
        mask += (slice_index // heads).to(tl.int64) * mask_batch + (slice_index % heads).to(tl.int64) * mask_head
    acc, total, top = (
        tl.zeros([STRIP, DIM], tl.float32),
        tl.zeros([STRIP], tl.float32),
        tl.full([STRIP], LOWEST, tl.float32),
    )
    for first in tl.range(start, tl.minimum(start + span, length), KEYS):
        columns = first + tl.arange(0, KEYS)
        keys = load_rows(k, k_batch, k_token, k_head, k_channel, kv_slice, kv_heads, columns, length, HEAD_DIM, DIM)
        values = load_rows(v, v_batch, v_token, v_head, v_channel, kv_slice, kv_heads, columns, length, HEAD_DIM, DIM)
        bias = tl.zeros([KEYS], tl.float32)
        if mask is not None:
            bias = load_bias(mask + columns.to(tl.int64) * mask_key, columns < length)
        bias = tl.where(columns < length, bias, -float("inf"))
        scores = tl.dot(for_product(queries), for_product(keys).T) * log2_scale + bias[None, :]
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, decay = tl.math.exp2(scores - new_top[:, None]), tl.math.exp2(top - new_top)
        values = for_product(values)
        acc = tl.dot(p.to(values.dtype), values, acc * decay[:, None])
        total, top = total * decay + tl.sum(p, 1), new_top
    places = index.to(tl.int64) * ROWS + strip
    total = tl.where(total == 0, 1.0, total)
    tl.store(partial + places[:, None] * DIM + tl.arange(0, DIM)[None, :], acc / total[:, None])
    tl.store(log_sums + places, top + tl.math.log2(total))


@triton.jit(do_not_specialize=["parts"])
def audit_merge(partial, log_sums, exact, signals, parts, DIM: tl.constexpr):
    """Some exact rows of a head, and its signal: their variance. What all rows share tells none from another."""
    count: tl.constexpr = ROWS // SIGNALS
    slice_index = tl.program_id(0).to(tl.int64) // SIGNALS
    rows = tl.program_id(0) % SIGNALS + tl.arange(0, count) * SIGNALS
    places = rows[:, None] * DIM + tl.arange(0, DIM)[None, :]
    acc, total, top = (
        tl.zeros([count, DIM], tl.float32),
        tl.zeros([count], tl.float32),
        tl.full([count], LOWEST, tl.float32),
    )
    for part in tl.range(parts, num_stages=4):
        index = slice_index * parts + part
        log_sum = tl.load(log_sums + index * ROWS + rows)
        new_top = tl.maximum(top, log_sum)
        weight, decay = tl.math.exp2(log_sum - new_top), tl.math.exp2(top - new_top)
        acc = acc * decay[:, None] + tl.load(partial + index * (ROWS * DIM) + places) * weight[:, None]
        total, top = total * decay + weight, new_top
    acc /= total[:, None]
    tl.store(exact + slice_index * (ROWS * DIM) + places, acc)
    centred = acc - tl.sum(acc * (1.0 / count), 0)[None, :]
    tl.store(signals + tl.program_id(0), tl.sum(centred * centred) * (1.0 / (count - 1)))


@triton.jit
def errors_of(
    out, out_batch, out_token, out_head, rows, exact, heads, length,
    HEAD_DIM: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Of this program's head in the audited rows, and of the worst of them, each over the head's own size."""
    slice_index, chosen = tl.program_id(0).to(tl.int64), tl.load(rows + tl.arange(0, ROWS))
    result = load_rows(out, out_batch, out_token, out_head, 1, slice_index, heads, chosen, length, HEAD_DIM, DIM)
    wanted = tl.load(exact + (slice_index * ROWS + tl.arange(0, ROWS))[:, None] * DIM + tl.arange(0, DIM)[None, :])
    gain = 1.0 / (tl.max(tl.abs(wanted)) + 1e-30)  # The squares of large values would overflow.
    off, wanted = (result.to(tl.float32) - wanted) * gain, wanted * gain
    squares = tl.sum(off * off, 1) / (tl.sum(wanted * wanted) + 1e-30)
    error = tl.sqrt(tl.sum(squares))
    return tl.where(error < 1.0, error, 1.0), tl.sqrt(tl.max(squares) * ROWS)  # NaN becomes 1 too.


@triton.jit(do_not_specialize=["state_batch", "heads", "length"], do_not_specialize_on_alignment=["state"])
def audit_again(
    out, out_batch, out_token, out_head, rows, exact, state, state_batch, heads, length,
    HEAD_DIM: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """After mending, which cannot cure an error that comes from rounding to 8 bits."""
    error, _ = errors_of(out, out_batch, out_token, out_head, rows, exact, heads, length, HEAD_DIM, DIM)
    tl.store(state + tl.program_id(0) // heads * state_batch + tl.program_id(0) % heads * WORDS + KEPT, error)


@triton.jit(
    do_not_specialize=["state_batch", "heads", "length", "blocks", "tiles", "width"],
    do_not_specialize_on_alignment=["state"],
)
def audit_heads(
    out, out_batch, out_token, out_head, rows, exact, state, state_batch, lists, counts, aim, forced_share,
    heads, length, blocks, tiles, width, HEAD_DIM: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Steers a head's budget by its error, and leaves lists that redo it with every tile if it failed, else none."""
    slice_index = tl.program_id(0).to(tl.int64)
    error, worst_row = errors_of(out, out_batch, out_token, out_head, rows, exact, heads, length, HEAD_DIM, DIM)
    failed = (tl.where(forced_share > 0, 0.0, tl.maximum(error / LIMIT, worst_row / ROW_LIMIT)) > 1.0).to(tl.int32)

    counts += slice_index * blocks
    lists += slice_index * blocks * width
    slots, computed = tl.arange(0, 256), tl.zeros([256], tl.int32)
    for first in range(0, blocks, 256):
        inside = first + slots < blocks
        count = tl.load(counts + first + slots, mask=inside, other=0)
        was_thinned = tl.load(lists + (first + slots) * width, mask=inside, other=0) != 0  # Summaries are listed first.
        redone = tl.where(was_thinned, tiles * failed, 0)
        tl.debug_barrier()
        tl.store(counts + first + slots, redone, mask=inside)
        computed += count + redone
    tl.debug_barrier()
    for block in range(blocks * failed):
        for first in range(0, tiles, 256):
            tl.store(lists + block * width + first + slots, first + slots, mask=first + slots < tiles)

    state += slice_index // heads * state_batch + slice_index % heads * WORDS
    change = tl.minimum(-tl.math.log2(error / aim + 1e-6), tl.where(failed != 0, -1.0, LARGEST_RISE))
    level = tl.load(state + LEVEL) + change
    tl.debug_barrier()
    tl.store(state + LEVEL, tl.minimum(tl.maximum(level, LOWEST_LEVEL), 0.0))
    tl.store(state + SHARE, tl.sum(computed.to(tl.float32)) / blocks / tiles)
    tl.store(state + ERROR, error)
    tl.store(state + MENDED, failed.to(tl.float32))
