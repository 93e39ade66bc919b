"""Runs a call through our kernels, a group of heads at a time."""

import contextlib
import functools
import math
import os
import threading

import torch
from torch import Tensor

from ..call import Call, Result
from . import forward, nvrtc, packing
from .mma_launch import attend_with_mma
from .packed import Packed, PackedQueries, expanded_mask, pack_keys_and_values, pack_queries
from .starter import TRITON, start
from .tiles import ADA, HOPPER, MMA_HEAD_DIMS, Tiles, mma_tiles, padded_head_dim, portable_tiles, specialised_tiles

HAS_TMA, HAS_GLUON = TRITON >= (3, 4), TRITON >= (3, 6)
if HAS_TMA:
    from triton.tools.tensor_descriptor import TensorDescriptor
if HAS_GLUON:
    try:
        from .hopper_launch import attend_on_hopper
    except (ImportError, AttributeError):  # Gluon is experimental, and renames things.
        HAS_GLUON = False

# Triton's switch for Hopper's own matrix instructions. With it Hopper is offered the kernels of an RTX 40.
WITHOUT_WGMMA = os.environ.get("DISABLE_MMA_V3") == "1"
OLDEST_NVRTC, NVRTC_WITH_FP8 = (12, 6), (12, 8)
# Half the size of Q at Wan 14B 720p, in groups still large enough to fill an H100 thirty times over.
PACKED_BYTES_PER_GROUP = 384 * 2**20
MASK_KINDS = {"none": forward.NO_MASK.value, "keys": forward.KEY_MASK.value, "full": forward.FULL_MASK.value}
one_thread_in_the_interpreter = threading.Lock() if packing.INTERPRETED.value else contextlib.nullcontext()


def tiles_for(call: Call, capability: tuple[int, int], fp8: bool) -> tuple[Tiles, ...]:
    """The portable kernel is always among them, in case this Triton or NVRTC gets the other wrong."""
    if capability == HOPPER and WITHOUT_WGMMA:
        capability = ADA
    portable = portable_tiles(capability, call.head_dim, fp8, TRITON)
    if call.mask_kind == "full" or call.causal or call.q.dtype == torch.float32:
        return portable
    if capability == HOPPER:
        specialised = specialised_tiles(capability, call.head_dim) if HAS_GLUON and not call.wants_lse else ()
        return *specialised, *portable
    if call.head_dim in MMA_HEAD_DIMS and nvrtc.version() >= (NVRTC_WITH_FP8 if fp8 else OLDEST_NVRTC):
        return mma_tiles(), *portable
    return portable


@functools.cache
def unread_alarm(device: torch.device) -> Tensor:
    return torch.empty(1, dtype=torch.int32, device=device)


def head_groups(call: Call, fp8: bool, tiles: Tiles) -> int:
    per_channel = call.queries * call.group + call.keys * (2 if fp8 or tiles.integer_values else 3)
    return math.ceil(call.batch * call.kv_heads * per_channel * padded_head_dim(call.head_dim) / PACKED_BYTES_PER_GROUP)


def quantised_attention(call: Call, fp8: bool, tiles: Tiles) -> Result:
    with one_thread_in_the_interpreter:
        if (groups := head_groups(call, fp8, tiles)) == 1:
            return _launch(call, fp8, tiles)
        out, lse = call.empty_result()
        for heads, part in call.head_groups(groups):
            _launch(part, fp8, tiles, (out[:, :, heads], None if lse is None else lse[:, heads]))
    return out, lse


def _launch(call: Call, fp8: bool, tiles: Tiles, into: Result | None = None) -> Result:
    alarm = call.alarm if call.alarm is not None else unread_alarm(call.device)
    packed = pack_keys_and_values(call, fp8, tiles)
    queries = None if tiles.specialised or tiles.mma else pack_queries(call, packed, tiles)
    result = into or call.empty_result()
    if tiles.mma:
        attend_with_mma(call, packed, result, alarm, fp8, tiles)
    elif queries is None:
        attend_on_hopper(call, packed, result[0], alarm, fp8, tiles)
    else:
        _attend_portably(call, queries, packed, result, alarm, fp8, tiles)
    return result


def _attend_portably(
    call: Call, queries: PackedQueries, packed: Packed, result: Result, alarm: Tensor, fp8: bool, tiles: Tiles
) -> None:
    (out, lse), (padded_rows, dim) = result, queries.q.shape
    operands = [queries.q, packed.k, packed.v]
    if tiles.tma:
        shapes = [[tiles.rows, dim], [tiles.keys, dim], [dim, tiles.keys] if fp8 else [tiles.keys, dim]]
        operands = [TensorDescriptor.from_tensor(x, shape) for x, shape in zip(operands, shapes, strict=True)]
    mask = expanded_mask(call, "full")
    start(
        forward.attend_packed, padded_rows // tiles.rows,
        *operands, queries.scales, packed.metadata, queries.mean_scores,
        mask, *((0,) * 4 if mask is None else mask.stride()),
        out, out.stride(0), out.stride(1), lse, 0 if lse is None else lse.stride(0), alarm,
        call.heads, call.group, call.queries, call.keys, call.head_dim, dim, tiles.rows, tiles.keys, fp8, tiles.tma,
        tiles.half_accumulator, MASK_KINDS[call.mask_kind], call.causal, lse is not None,
        num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.most_registers,
    )  # fmt: skip
