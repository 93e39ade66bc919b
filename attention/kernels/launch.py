"""Runs a call through our kernels, a group of heads at a time."""

import contextlib
import functools
import math
import threading

import torch
from torch import Tensor

from ..call import Call, Result
from . import forward, packing
from .packed import Packed, expanded_mask, pack_keys_and_values
from .starter import TRITON, start
from .tiles import Tiles, padded_head_dim, portable_tiles, specialised_tiles

HAS_TMA, HAS_GLUON = TRITON >= (3, 4), TRITON >= (3, 6)
if HAS_TMA:
    from triton.tools.tensor_descriptor import TensorDescriptor
if HAS_GLUON:
    try:
        from .hopper_launch import attend_on_hopper
    except (ImportError, AttributeError):  # Gluon is experimental, and renames things.
        HAS_GLUON = False

# Half the size of Q at Wan 14B 720p, in groups still large enough to fill an H100 thirty times over.
PACKED_BYTES_PER_GROUP = 384 * 2**20
MASK_KINDS = {"none": forward.NO_MASK.value, "keys": forward.KEY_MASK.value, "full": forward.FULL_MASK.value}
_one_thread_in_the_interpreter = threading.Lock() if packing.INTERPRETED.value else contextlib.nullcontext()


def tiles_for(call: Call, capability: tuple[int, int], fp8: bool) -> tuple[Tiles, ...]:
    """The portable kernel is always among them, in case this Triton gets the other wrong."""
    portable = portable_tiles(capability, call.head_dim, fp8, TRITON)
    plain = call.mask_kind != "full" and not call.causal and not call.wants_lse and call.q.dtype != torch.float32
    return (*specialised_tiles(capability, call.head_dim), *portable) if plain and HAS_GLUON else portable


@functools.cache
def _unread_alarm(device: torch.device) -> Tensor:
    return torch.empty(1, dtype=torch.int32, device=device)


def quantised_attention(call: Call, fp8: bool, tiles: Tiles) -> Result:
    out, lse = call.empty_result()
    alarm = call.alarm if call.alarm is not None else _unread_alarm(call.device)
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
    packed = pack_keys_and_values(call, fp8, tiles)
    if tiles.specialised:
        attend_on_hopper(call, packed, out, alarm, fp8, tiles)
    else:
        _attend_portably(call, packed, out, lse, alarm, fp8, tiles)


def _attend_portably(
    call: Call, packed: Packed, out: Tensor, lse: Tensor | None, alarm: Tensor, fp8: bool, tiles: Tiles
) -> None:
    q, dim = call.q, padded_head_dim(call.head_dim)
    q_tiles = call.batch * call.heads * math.ceil(call.queries / tiles.rows)
    packed_q = q.new_empty((q_tiles * tiles.rows, dim), dtype=torch.int8)
    q_scales = q.new_empty(q_tiles * tiles.rows, dtype=torch.float32)
    mean_scores = None if lse is None else torch.empty_like(q_scales)
    start(
        packing.pack_queries, q_tiles,
        q, *q.stride(), packed.centres, packed.rotation, packed_q, q_scales, mean_scores,
        call.scale * math.log2(math.e), call.heads, call.group, call.queries,
        call.head_dim, dim, tiles.rows, lse is not None, num_warps=tiles.rows // 16,
    )  # fmt: skip

    operands = [packed_q, packed.k, packed.v]
    if tiles.tma:
        shapes = [[tiles.rows, dim], [tiles.keys, dim], [dim, tiles.keys] if fp8 else [tiles.keys, dim]]
        operands = [TensorDescriptor.from_tensor(x, shape) for x, shape in zip(operands, shapes, strict=True)]
    mask = expanded_mask(call, "full")
    start(
        forward.attend_packed, q_tiles,
        *operands, q_scales, packed.notes, mean_scores, mask, *((0,) * 4 if mask is None else mask.stride()),
        out, out.stride(0), out.stride(1), lse, 0 if lse is None else lse.stride(0), alarm,
        call.heads, call.group, call.queries, call.keys, call.head_dim, dim, tiles.rows, tiles.keys, fp8, tiles.tma,
        tiles.half_accumulator, MASK_KINDS[call.mask_kind], call.causal, lse is not None,
        num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.most_registers,
    )  # fmt: skip
