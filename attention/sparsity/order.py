"""The order of a head's tokens: the exact ones, then the rest, halved again and again along their keys' main axis.

It is found anew at each call. Kept for every layer of Wan 14B at 720p, it would take 0.5 GB.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..call import Call
from ..kernels import regrouping
from ..kernels.routing import GROUP
from ..kernels.starter import start
from ..kernels.tiles import padded_head_dim

TILE = 128  # Every kernel's tile of keys divides it.
OUTLIERS = 128  # At least so many tokens with the most unusual query or key stay exact. No summary can stand for them.
PIECE = regrouping.PIECE.value
# Tokens that stand for a run, warps and stages. A sample of 256 groups no better.
IN_ONE_PIECE, IN_PIECES = (32, 1, 3), (64, 4, 1)


def exact_tokens(tokens: int, ends: int) -> int:
    return min(tokens, math.ceil((2 * ends + OUTLIERS) / TILE) * TILE)


def regrouped(call: Call, ends: int) -> Tensor:
    """int32 (batch * key heads, tokens). The first `exact_tokens` of each row are both ends and the outliers."""
    q, k, length, slices, dim = call.q, call.k, call.keys, call.batch * call.kv_heads, padded_head_dim(call.head_dim)
    tokens = torch.arange(length, dtype=torch.int32, device=call.device)
    order = (tokens.roll(ends) if ends else tokens).repeat(slices, 1)
    if (first := exact_tokens(length, ends)) == length:
        return order
    features, bins = k.new_empty((slices, length, dim), dtype=torch.int8), torch.empty_like(order, dtype=torch.int8)
    counts = order.new_empty((slices * 3 * math.ceil(length / PIECE), regrouping.BINS.value))
    pieces, other = math.ceil((length - 2 * ends) / PIECE), order.clone()
    start(
        regrouping.regroup_survey, slices * pieces, q, *q.stride(), k, *k.stride(), features, bins, counts,
        call.kv_heads, call.group, length, ends, call.head_dim, dim, num_warps=4,
    )  # fmt: skip
    whole = (2 * ends, length, 1, 1, length, pieces)
    start(regrouping.regroup_move, slices * pieces, other, order, bins, counts, *whole, first - 2 * ends, num_warps=4)
    other.copy_(order)
    for units, runs, unit in _halvings(math.ceil((length - first) / TILE)):
        longest = math.ceil(units / runs) * unit
        pieces, slots = math.ceil(longest / PIECE), min(PIECE, 1 << (longest - 1).bit_length())
        programs, step = slices * runs * pieces, (order, other, bins, counts, first, length, units, runs, unit, pieces)
        sampled, warps, stages = IN_ONE_PIECE if pieces == 1 else IN_PIECES
        start(
            regrouping.regroup_score, programs, features, *step, dim, slots, pieces == 1, sampled,
            num_warps=warps, num_stages=stages,
        )  # fmt: skip
        if pieces > 1:
            start(regrouping.regroup_move, programs, *step, 0, num_warps=4)
        order, other = other, order
    return order


def _halvings(tiles: int) -> Iterator[tuple[int, int, int]]:
    """Each as (units, runs, tokens in a unit): down to whole tiles, then to the groups inside a tile."""
    for level in range((tiles - 1).bit_length()):
        yield tiles, 1 << level, TILE
    runs, unit = tiles, TILE // 2
    while unit >= GROUP.value:
        yield 2 * runs, runs, unit
        runs, unit = 2 * runs, unit // 2
