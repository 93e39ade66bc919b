"""Allocates the packed tiles and launches the kernels, a group of heads at a time."""

import contextlib
import functools
import math
import threading

import torch
from torch import Tensor

from ..call import Call, Result
from . import forward, packing
from .tiles import Tiles, padded_head_dim

try:
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:  # Before Triton 3.4.
    TensorDescriptor = None

HAS_TMA = TensorDescriptor is not None
# Half the size of Q at Wan 14B 720p, in groups still large enough to fill an H100 thirty times over.
PACKED_BYTES_PER_GROUP = 384 * 2**20
MASK_KINDS = {"none": forward.NO_MASK.value, "keys": forward.KEY_MASK.value, "full": forward.FULL_MASK.value}
_one_thread_in_the_interpreter = threading.Lock() if packing.INTERPRETED.value else contextlib.nullcontext()


@functools.cache
def _rotation(dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A Hadamard matrix with fixed random row signs. Entries of ±1 are exact in every dtype."""
    matrix = torch.ones(1, 1, device="cpu")
    while len(matrix) < dim:
        matrix = torch.cat((torch.cat((matrix, matrix), 1), torch.cat((matrix, -matrix), 1)))
    flips = torch.randint(2, (dim, 1), generator=torch.Generator().manual_seed(0), device="cpu")
    return (matrix * (1 - 2 * flips)).to(device, dtype)


def quantised_attention(call: Call, fp8: bool, tiles: Tiles) -> Result:
    out, lse = call.empty_result()
    alarm = call.alarm if call.alarm is not None else torch.empty(1, dtype=torch.int32, device=call.device)
    tokens_per_kv_head = call.queries * call.group + call.keys * (2 if fp8 else 3)
    packed_bytes = call.batch * call.kv_heads * tokens_per_kv_head * padded_head_dim(call.head_dim)
    groups = math.ceil(packed_bytes / PACKED_BYTES_PER_GROUP)
    with _one_thread_in_the_interpreter:
        if groups == 1:
            _launch(call, out, lse, alarm, fp8, tiles)
        else:
            for heads, part in call.head_groups(groups):
                _launch(part, out[:, :, heads], None if lse is None else lse[:, heads], alarm, fp8, tiles)
    return out, lse


def _launch(call: Call, out: Tensor, lse: Tensor | None, alarm: Tensor, fp8: bool, tiles: Tiles) -> None:
    q, k, v, dim = call.q, call.k, call.v, padded_head_dim(call.head_dim)
    kv_slices = call.batch * call.kv_heads
    q_tiles = call.batch * call.heads * math.ceil(call.queries / tiles.rows)
    k_tiles = kv_slices * math.ceil(call.keys / tiles.keys)
    v_tile = (dim, tiles.keys) if fp8 else (tiles.keys, dim)
    empty = functools.partial(torch.empty, device=call.device, dtype=torch.float32)
    # fp32 inputs are rotated in bf16: the same range, in half the shared memory.
    rotation_dtype = torch.float16 if q.dtype == torch.float16 else torch.bfloat16
    rotation = _rotation(min(dim, packing.WIDEST_ROTATION.value), rotation_dtype, call.device)
    widths = {"HEAD_DIM": call.head_dim, "DIM": dim}
    keys_and_values = (k, *k.stride(), v, *v.stride())

    parts = empty(kv_slices * packing.SUMMARY_PARTS.value, 2, dim)
    packing.summarise_keys_and_values[(len(parts),)](
        *keys_and_values, parts, call.kv_heads, call.keys, **widths, ROWS=8192 // dim, num_warps=8
    )

    v_dtype = torch.float8_e4m3fn if fp8 and not packing.INTERPRETED.value else torch.float16
    packed_k = empty(k_tiles * tiles.keys, dim, dtype=torch.int8)
    packed_v = empty(k_tiles * v_tile[0], v_tile[1], dtype=v_dtype)
    k_scales, summary = empty(k_tiles), empty(kv_slices, 2, dim)
    packing.pack_keys_and_values[(k_tiles,)](
        *keys_and_values, parts, rotation, packed_k, packed_v, k_scales, summary, call.kv_heads, call.keys,
        **widths, KEYS=tiles.keys, FP8=fp8, num_warps=8,
    )  # fmt: skip

    packed_q, q_scales = empty(q_tiles * tiles.rows, dim, dtype=torch.int8), empty(q_tiles * tiles.rows)
    mean_scores = None if lse is None else torch.empty_like(q_scales)
    packing.pack_queries[(q_tiles,)](
        q, *q.stride(), summary, rotation, packed_q, q_scales, mean_scores, call.scale * math.log2(math.e),
        call.heads, call.group, call.queries, **widths, ROWS=tiles.rows, LSE=lse is not None,
        num_warps=tiles.rows // 16,
    )  # fmt: skip

    packed = [packed_q, packed_k, packed_v]
    if tiles.tma:
        shapes = [(tiles.rows, dim), (tiles.keys, dim), v_tile]
        packed = [TensorDescriptor.from_tensor(x, list(shape)) for x, shape in zip(packed, shapes, strict=True)]
    mask = None if call.mask is None else call.mask.expand(call.batch, call.heads, call.queries, call.keys)
    forward.attend_packed[(q_tiles,)](
        *packed, q_scales, k_scales, summary, mean_scores, mask, *((0,) * 4 if mask is None else mask.stride()),
        out, out.stride(0), out.stride(1), lse, 0 if lse is None else lse.stride(0), alarm,
        call.heads, call.group, call.queries, call.keys,
        **widths, ROWS=tiles.rows, KEYS=tiles.keys, FP8=fp8, TMA=tiles.tma, HALF_ACCUMULATOR=tiles.half_accumulator,
        MASK=MASK_KINDS[call.mask_kind], CAUSAL=call.causal, LSE=lse is not None,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
