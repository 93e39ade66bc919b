"""Packs a call's K and V for any attention kernel, and its Q for the portable one."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..call import Call
from . import packing
from .starter import start
from .tiles import Tiles, padded_head_dim

FP8_MAX = 448.0
IN_PLACE: tuple[Tensor | int | None, ...] = (None,) * 5


class Packed(NamedTuple):
    k: Tensor
    v: Tensor
    metadata: Tensor
    centres: Tensor | None  # What was taken from K, for the LSE.
    rotation: Tensor
    channel_scales: Tensor | None = None  # What each channel of V was divided by, for INT8 values.


class Regrouped(NamedTuple):
    """Keys and values for sparse attention: in a new order, and followed by tiles of summaries."""

    order: Tensor  # int32 (slices, keys)
    k_summaries: Tensor  # (slices, groups, padded head size)
    v_summaries: Tensor
    mask: Tensor  # float32 (batch, key heads, 1, slots). It stands for the call's, and hides the empty slots.


class PackedQueries(NamedTuple):
    q: Tensor
    scales: Tensor
    mean_scores: Tensor | None  # What centring K took from each row's scores.


@functools.cache
def rotation_matrix(dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A Hadamard matrix with fixed random row signs. Entries of ±1 are exact in every dtype."""
    matrix = torch.ones(1, 1, device="cpu")
    while len(matrix) < dim:
        matrix = torch.cat((torch.cat((matrix, matrix), 1), torch.cat((matrix, -matrix), 1)))
    flips = torch.randint(2, (dim, 1), generator=torch.Generator().manual_seed(0), device="cpu")
    return (matrix * (1 - 2 * flips)).to(device, dtype)


def expanded_mask(call: Call, kind: str) -> Tensor | None:
    """The call's mask if it is of that kind."""
    if call.mask is None or call.mask_kind != kind:
        return None
    return call.mask.expand(call.batch, call.heads, call.queries, call.keys)


def largest_value(fp8: bool, tiles: Tiles) -> float:
    """What a tile of V is scaled to. An fp16 accumulator must hold that times an FP8 probability for each key."""
    if tiles.integer_values:
        return 127.0
    if not fp8:
        return 1.0
    # A power of two below FP8's largest, so that V is rounded as finely as in the full range.
    return FP8_MAX / (4 * tiles.keys) if tiles.half_accumulator else FP8_MAX


def pack_keys_and_values(call: Call, fp8: bool, shape: Tiles, regrouped: Regrouped | None = None) -> Packed:
    k, v, dim, keys = call.k, call.v, padded_head_dim(call.head_dim), shape.keys
    slices = call.batch * call.kv_heads
    mask, length, gathering = expanded_mask(call, "keys"), call.keys, IN_PLACE
    if regrouped is not None:
        mask, length = regrouped.mask, regrouped.mask.shape[3]
        gathering = (*regrouped[:3], call.keys, regrouped.k_summaries.shape[1])
    tiles = slices * math.ceil(length / keys)
    v_dtype = torch.float8_e4m3fn if fp8 and not packing.INTERPRETED.value else torch.float16
    v_dtype = torch.uint8 if shape.integer_values else v_dtype
    transposed = fp8 or shape.mma
    v_shape = (tiles * dim, keys) if transposed else (tiles * keys, dim)
    # fp32 inputs are rotated in bf16: the same range, in half the shared memory.
    rotation_dtype = torch.float16 if k.dtype == torch.float16 else torch.bfloat16
    packed = Packed(
        k.new_empty((tiles * keys, dim), dtype=torch.int8),
        k.new_empty(v_shape, dtype=v_dtype),
        k.new_empty((tiles, packing.KEY_BIASES.value + keys * (1 + shape.integer_values)), dtype=torch.float32),
        k.new_empty((slices, dim), dtype=torch.float32) if call.wants_lse else None,
        rotation_matrix(min(dim, packing.WIDEST_ROTATION.value), rotation_dtype, call.device),
        k.new_empty((slices, dim), dtype=torch.float32) if shape.integer_values else None,
    )
    mask_strides = (0, 0, 0) if mask is None else (mask.stride(0), mask.stride(1), mask.stride(3))
    start(
        packing.pack_keys_and_values, 2 * tiles,
        k, *k.stride(), v, *v.stride(), mask, *mask_strides, *packed, call.kv_heads, length, *gathering,
        call.head_dim, dim, keys, fp8, transposed, largest_value(fp8, shape), num_warps=4,
    )  # fmt: skip
    return packed


def pack_queries(call: Call, packed: Packed, shape: Tiles) -> PackedQueries:
    q, dim = call.q, padded_head_dim(call.head_dim)
    tiles = call.batch * call.heads * math.ceil(call.queries / shape.rows)
    scales = q.new_empty(tiles * shape.rows, dtype=torch.float32)
    mean_scores = torch.empty_like(scales) if call.wants_lse else None
    queries = PackedQueries(q.new_empty((tiles * shape.rows, dim), dtype=torch.int8), scales, mean_scores)
    start(
        packing.pack_queries, tiles,
        q, *q.stride(), packed.centres, packed.rotation, *queries,
        call.scale * math.log2(math.e), call.heads, call.group, call.queries,
        call.head_dim, dim, shape.rows, call.wants_lse, num_warps=shape.rows // 16,
    )  # fmt: skip
    return queries
