"""The attention kernel for Hopper, in Gluon.

One program stays on each core. One warp streams tiles of K and V into shared memory, and three warpgroups share
them, each with 64 queries. They run out of step, so one's softmax overlaps another's matrix products.

For sparse attention `listed` holds the fields of a TileLists and the lists' width. It is empty for dense attention.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from .forward import FP8_DEPTH, LOWEST_MAX
from .hopper_softmax import as_operand, probabilities
from .packing import IS_BIASED, K_SCALE, KEY_BIASES, ROUNDER, SCALE_FLOOR, V_SCALE

ROWS, WARPGROUPS = gl.constexpr(64), gl.constexpr(3)
SUM_WIDTH = gl.constexpr(8)  # The narrowest matrix product.
ROW_MAJOR = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
# Places in a tile's scales, in shared memory. The accumulator's scale is the latest V scale that was not zero.
AT_K_SCALE, AT_IS_BIASED, AT_RESCALE, AT_ACC_SCALE, SCALES = (gl.constexpr(place) for place in range(5))
LISTS, COUNTS, ORDER, FIRST_SUMMARY, SUMMARY_BIASES, JOBS, WIDTH = (gl.constexpr(place) for place in range(7))
# Renamed after Triton 3.6.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
start_loading = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.constexpr_function
def accumulator_layout(width, operand_bits):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, width, 256 // operand_bits])


@gluon.jit
def next_stage(stage, phase, STAGES: gl.constexpr):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def scales_of(tile_info, acc_scale):
    """A tile's scales, and the accumulator's scale from this tile on."""
    v_scale = gl.load(tile_info + V_SCALE)
    new_acc_scale = gl.where(v_scale == 0, acc_scale, v_scale)
    place = gl.arange(0, SCALES, gl.BlockedLayout([1], [32], [1], [0]))
    scales = gl.where(place == AT_ACC_SCALE, new_acc_scale, acc_scale / new_acc_scale)
    scales = gl.where(place == AT_K_SCALE, gl.load(tile_info + K_SCALE), scales)
    return gl.where(place == AT_IS_BIASED, gl.load(tile_info + IS_BIASED), scales), new_acc_scale


@gluon.jit
def with_number(scales, number, first_summary):
    """Marks a biased tile, as every tile of summaries is, with one more than its number."""
    mark = gl.where((scales != 0) | (number >= first_summary), (number + 1).to(gl.float32), 0.0)
    return gl.where(gl.arange(0, SCALES, scales.type.layout) == AT_IS_BIASED, mark, scales)


@gluon.jit
def read(scales, PLACE: gl.constexpr):
    return gl.sum(scales.slice(PLACE, 1).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def job_in_turn(turn, listed, key_tiles):
    """The job, and how many tiles it has."""
    if len(listed) == 0:
        return turn, key_tiles
    else:
        job = gl.load(listed[JOBS] + turn)
        return job, gl.load(listed[COUNTS] + job)


@gluon.jit
def stream_tile(k_source, v_source, ring, tile, scales, stage, phase):
    k_tiles, v_tiles, scale_ring, filled, emptied = ring
    mbarrier.wait(emptied.index(stage), phase)
    scale_ring.index(stage).store(scales)
    sync_warps()
    mbarrier.expect(filled.index(stage), k_source.block_type.nbytes + v_source.block_type.nbytes)
    start_loading(k_source, [tile * k_tiles.shape[1], 0], filled.index(stage), k_tiles.index(stage))
    start_loading(v_source, [tile * v_tiles.shape[1], 0], filled.index(stage), v_tiles.index(stage))
    return next_stage(stage, phase, k_tiles.shape[0])


@gluon.jit
def stream_tiles(k_source, v_source, metadata, ring, sizes, listed):
    jobs, _, group, queries, key_tiles = sizes
    info_size: gl.constexpr = KEY_BIASES + k_source.block_type.shape[0]
    stage, phase = 0, 1
    for turn in range(gl.program_id(0), jobs, gl.num_programs(0)):
        job, count = job_in_turn(turn, listed, key_tiles)
        first = job // gl.cdiv(queries, WARPGROUPS * ROWS) // group * key_tiles
        acc_scale = gl.to_tensor(1.0)
        if len(listed) == 0:
            for tile in range(first, first + key_tiles):
                scales, acc_scale = scales_of(metadata + tile.to(gl.int64) * info_size, acc_scale)
                stage, phase = stream_tile(k_source, v_source, ring, tile, scales, stage, phase)
        else:
            entries = listed[LISTS] + job.to(gl.int64) * listed[WIDTH]
            number = gl.load(entries)
            for index in range(count):
                following = gl.load(entries + gl.minimum(index + 1, count - 1))  # Early, to hide the wait for it.
                scales, acc_scale = scales_of(metadata + (first + number).to(gl.int64) * info_size, acc_scale)
                scales = with_number(scales, number, listed[FIRST_SUMMARY])
                stage, phase = stream_tile(k_source, v_source, ring, first + number, scales, stage, phase)
                number = following


@gluon.jit
def release(emptied, stage, phase):
    sync_warps()
    mbarrier.arrive(emptied.index(stage))
    return next_stage(stage, phase, emptied.shape[0])


@gluon.jit
def multiply(a, b, acc, use_acc: gl.constexpr):
    return warpgroup_mma_wait(0, deps=[warpgroup_mma(a, b, acc, use_acc=use_acc, is_async=True)])


@gluon.jit
def by_row(x, like):
    """A value for each row, held by the threads that hold that row of `like`."""
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def rows_from(start, queries, listed, slice_index):
    """The rows of Q and of the output that 64 slots stand for. Past the end they are at least `queries`."""
    slots = start + gl.arange(0, ROWS, gl.SliceLayout(1, ROW_MAJOR))
    if len(listed) != 0:
        slots = gl.load(listed[ORDER] + slice_index.to(gl.int64) * queries + slots, slots < queries, queries)
    return slots[:, None]


@gluon.jit
def quantise_queries(source, batch, head, rows, queries, q_tile, HEAD_DIM: gl.constexpr):
    """Leaves them in `q_tile`, rotated and in INT8, and returns each row's scale."""
    q, q_batch, q_token, q_head, signs, log2_scale = source
    dim: gl.constexpr = q_tile.shape[1]
    rotated_layout: gl.constexpr = accumulator_layout(dim, 16)
    channels = gl.arange(0, dim, gl.SliceLayout(0, ROW_MAJOR))[None, :]
    pointers = q + batch * q_batch + head * q_head + rows.to(gl.int64) * q_token + channels
    values = gl.load(pointers, mask=(rows < queries) & (channels < HEAD_DIM), other=0.0).to(signs.dtype)
    values = gl.convert_layout(values, gl.DotOperandLayout(0, rotated_layout, 2))
    rotated = multiply(values, signs, gl.zeros([ROWS, dim], gl.float32, rotated_layout), False)
    scale = gl.max(gl.abs(rotated), 1) / 127.0 + SCALE_FLOOR
    scaled = rotated * (gl.where(log2_scale < 0, -1.0, 1.0) / scale)[:, None]
    q_tile.store((scaled + ROUNDER).to(gl.int32, bitcast=True).to(gl.int8))
    fence_async_shared()
    sync_warps()
    return scale * gl.abs(log2_scale)


@gluon.jit
def either(a, b):
    return a


@gluon.jit
def start_row_sums(p, ones):
    """By a product with ones: 3% faster than adding them with FP8, 16% with fp16."""
    bits: gl.constexpr = p.dtype.primitive_bitwidth
    sums = gl.zeros([ROWS, SUM_WIDTH], gl.float32, accumulator_layout(SUM_WIDTH, bits))
    return warpgroup_mma(as_operand(p, sums, bits), ones, sums, use_acc=False, is_async=True)


@gluon.jit
def row_sums(pending, like):
    equal_columns = warpgroup_mma_wait(0, deps=[pending])
    return gl.convert_layout(gl.reduce(equal_columns, 1, either), like.type.layout, assert_trivial=True)


@gluon.jit
def attend_tile(state, q_tile, q_scale, k_tile, v_tile, scales, biases, ones):
    acc, row_sum, max_score = state
    keys: gl.constexpr = k_tile.shape[0]
    fp8: gl.constexpr = v_tile.dtype == gl.float8e4nv
    no_scores = gl.zeros([ROWS, keys], gl.int32, accumulator_layout(keys, 8))
    pending = warpgroup_mma(q_tile, k_tile.permute((1, 0)), no_scores, use_acc=False, is_async=True)
    scale, is_biased, floor = q_scale * read(scales, AT_K_SCALE), read(scales, AT_IS_BIASED), max_score
    if fp8:
        log2_row_sum = gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [row_sum], gl.float32, True, 1)
        floor = gl.maximum(max_score + (log2_row_sum - FP8_DEPTH), LOWEST_MAX)
    scores = warpgroup_mma_wait(0, deps=[pending])
    p, new_max = probabilities(scores, scale, floor, biases, is_biased, acc, fp8)
    decay = gl.exp2(max_score - new_max)
    sums = start_row_sums(p, ones)
    row_sum *= decay
    acc_decay = by_row(decay * read(scales, AT_RESCALE), acc)
    if fp8:
        row_sum += row_sums(sums, row_sum)  # First, since the product needs their registers.
        # Each tile is summed apart: the FP8 unit's own accumulator is too narrow for a whole row.
        acc = acc * acc_decay + multiply(p, v_tile.permute((1, 0)), gl.zeros_like(acc), False)
    else:
        acc = multiply(p, v_tile, acc * acc_decay, True)
        row_sum += row_sums(sums, row_sum)
    return acc, row_sum, new_max


@gluon.jit
def biases_for(metadata, first_tile, index, job, key_tiles, listed, KEYS: gl.constexpr):
    """What `start_of` finds a tile's biases by."""
    if len(listed) == 0:
        return (metadata + (first_tile + index).to(gl.int64) * (KEY_BIASES + KEYS) + KEY_BIASES,)
    else:
        summary_biases = listed[SUMMARY_BIASES] + job.to(gl.int64) * (key_tiles - listed[FIRST_SUMMARY]) * KEYS
        return metadata + first_tile.to(gl.int64) * (KEY_BIASES + KEYS), summary_biases, listed[FIRST_SUMMARY]


@gluon.jit
def attend_rows(
    source, target, ring, sizes, listed, metadata, q_tiles, ones, INDEX: gl.constexpr, HEAD_DIM: gl.constexpr
):
    k_tiles, v_tiles, scale_ring, filled, emptied = ring
    jobs, heads, group, queries, key_tiles = sizes
    keys: gl.constexpr = k_tiles.shape[1]
    dim: gl.constexpr = k_tiles.shape[2]
    row_layout: gl.constexpr = gl.SliceLayout(1, accumulator_layout(keys, 8))
    q_tile = q_tiles.index(INDEX)
    jobs_a_slice = gl.cdiv(queries, WARPGROUPS * ROWS)
    stage, phase = 0, 0
    for turn in range(gl.program_id(0), jobs, gl.num_programs(0)):
        job, count = job_in_turn(turn, listed, key_tiles)
        if len(listed) == 0 or count > 0:
            slice_index = job // jobs_a_slice
            batch, head = (slice_index // heads).to(gl.int64), (slice_index % heads).to(gl.int64)
            start = (job % jobs_a_slice * WARPGROUPS + INDEX) * ROWS
            rows = rows_from(start, queries, listed, slice_index)
            q_scale = quantise_queries(source, batch, head, rows, queries, q_tile, HEAD_DIM)
            q_scale = gl.convert_layout(q_scale, row_layout, assert_trivial=True)
            state = (
                gl.zeros([ROWS, dim], gl.float32, accumulator_layout(dim, v_tiles.dtype.primitive_bitwidth)),
                q_scale * 0.0,  # NaN for a query that is not finite.
                gl.full([ROWS], LOWEST_MAX, gl.float32, row_layout),
            )
            for index in range(count):
                biases = biases_for(metadata, slice_index // group * key_tiles, index, job, key_tiles, listed, keys)
                mbarrier.wait(filled.index(stage), phase)
                state = attend_tile(
                    state, q_tile, q_scale, k_tiles.index(stage), v_tiles.index(stage), scale_ring.index(stage),
                    biases, ones.permute((1, 0)),
                )  # fmt: skip
                if index < count - 1:
                    stage, phase = release(emptied, stage, phase)
            acc, row_sum, max_score = state
            # A row that sees no key gives zeros, as in SDPA. Any other without a sum has overflowed, and gives NaN.
            factor = read(scale_ring.index(stage), AT_ACC_SCALE) / gl.where(
                (row_sum == 0) & (max_score == LOWEST_MAX), 1.0, row_sum
            )
            stage, phase = release(emptied, stage, phase)
            store_rows(target, acc * by_row(factor, acc), batch, head, start, queries, listed, slice_index, HEAD_DIM)


@gluon.jit
def store_rows(target, result, batch, head, start, queries, listed, slice_index, HEAD_DIM: gl.constexpr):
    out, out_batch, out_token, alarm = target
    narrow = result.to(out.dtype.element_ty)
    slots = gl.arange(0, ROWS, gl.SliceLayout(1, result.type.layout))
    row_is_bad = gl.sum(narrow.to(gl.float32) * 0.0, 1) != 0
    gl.store(alarm + slots * 0, 1, mask=row_is_bad & (start + slots < queries))
    rows = rows_from(start, queries, listed, slice_index)
    channels = gl.arange(0, result.shape[1], gl.SliceLayout(0, ROW_MAJOR))[None, :]
    pointers = out + batch * out_batch + head * HEAD_DIM + rows.to(gl.int64) * out_token + channels
    gl.store(pointers, gl.convert_layout(narrow, ROW_MAJOR), mask=(rows < queries) & (channels < HEAD_DIM))


@gluon.jit
def in_shared_memory(x):
    return gl.allocate_shared_memory(x.dtype, x.shape, gl.NVMMASharedLayout.get_default_for(x.shape, x.dtype), x)


@gluon.jit
def ones_for(KEYS: gl.constexpr, DTYPE: gl.constexpr):
    if gl.float8e4nv == DTYPE:  # As bits: converted from a constant, it comes out wrong with Triton 3.6.
        return gl.full([SUM_WIDTH, KEYS], 0x38, gl.int8, ROW_MAJOR).to(DTYPE, bitcast=True)
    else:
        return gl.full([SUM_WIDTH, KEYS], 1.0, DTYPE, ROW_MAJOR)


@gluon.jit(
    do_not_specialize=["jobs", "heads", "group", "queries", "key_tiles", "first_summary", "width"],
    do_not_specialize_on_alignment=["alarm"],
)
def attend_specialised(
    q, q_batch, q_token, q_head, k_source, v_source, metadata, rotation, out, out_batch, out_token, alarm,
    log2_scale, jobs, heads, group, queries, key_tiles,
    lists, counts, order, first_summary, summary_biases, turns, width, HEAD_DIM: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    keys: gl.constexpr = k_source.block_type.shape[0]
    dim: gl.constexpr = k_source.block_type.shape[1]
    v_shape: gl.constexpr = v_source.block_type.shape
    k_tiles = gl.allocate_shared_memory(gl.int8, [STAGES, keys, dim], k_source.layout)
    v_tiles = gl.allocate_shared_memory(v_source.dtype, [STAGES, v_shape[0], v_shape[1]], v_source.layout)
    q_tiles = gl.allocate_shared_memory(gl.int8, [WARPGROUPS, ROWS, dim], k_source.layout)
    scale_ring = gl.allocate_shared_memory(gl.float32, [STAGES, SCALES], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(emptied.index(stage), count=WARPGROUPS)
    rows, columns = gl.arange(0, dim, gl.SliceLayout(1, ROW_MAJOR)), gl.arange(0, dim, gl.SliceLayout(0, ROW_MAJOR))
    signs = in_shared_memory(gl.load(rotation + rows[:, None] * dim + columns[None, :]))
    ones = in_shared_memory(ones_for(keys, v_source.dtype))
    fence_async_shared()

    source = (q, q_batch, q_token, q_head, signs, log2_scale)
    target = (out, out_batch, out_token, alarm)
    ring = (k_tiles, v_tiles, scale_ring, filled, emptied)
    sizes = (jobs, heads, group, queries, key_tiles)
    listed = () if lists is None else (lists, counts, order, first_summary, summary_biases, turns, width)
    gl.warp_specialize(
        [
            (attend_rows, (source, target, ring, sizes, listed, metadata, q_tiles, ones, 0, HEAD_DIM)),
            (attend_rows, (source, target, ring, sizes, listed, metadata, q_tiles, ones, 1, HEAD_DIM)),
            (attend_rows, (source, target, ring, sizes, listed, metadata, q_tiles, ones, 2, HEAD_DIM)),
            (stream_tiles, (k_source, v_source, metadata, ring, sizes, listed)),
        ],
        [4, 4, 1],  # Warps, then registers, of all but the first.
        [160, 160, 24],
    )
