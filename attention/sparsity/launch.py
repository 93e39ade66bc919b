"""Runs a sparse call: regroups, summarises, routes, attends, audits and mends, with no wait for the GPU."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..call import Call
from ..kernels import auditing, launch, listed, packing, routing
from ..kernels.mma_launch import TileLists, attend_with_mma
from ..kernels.packed import Packed, Regrouped, expanded_mask, pack_keys_and_values
from ..kernels.starter import start
from ..kernels.tiles import HOPPER, Tiles, mma_tiles, padded_head_dim, specialised_tiles
from .budgets import AUDITED_ROWS, PEAK, RISK_PER_ERROR, Budgets
from .order import exact_tokens, regrouped

LOG2_E = math.log2(math.e)
MOST_PARTS, KEYS_IN_A_PART = 16, 1024
# Whether its values are FP8, and its tiles. The interpreter is fastest with large ones.
FORMS = {
    "hopper": (True, specialised_tiles(HOPPER, 128)[0]),
    "mma": (False, mma_tiles(integer_values=True)),
    "portable": (False, Tiles(128, 128, 4, 1) if packing.INTERPRETED.value else Tiles(64, 64, 4, 2)),
}


class Audit(NamedTuple):
    rows: Tensor
    exact: Tensor  # float32 (batch * heads, rows, padded head size)
    signals: Tensor


def form_for(call: Call) -> str:
    """The fastest kernel that takes lists of tiles and such a call on its GPU."""
    if call.device.type != "cuda":
        return "portable"
    tiles = launch.tiles_for(call, torch.cuda.get_device_capability(call.device), fp8=False)[0]
    return "hopper" if tiles.specialised else "mma" if tiles.mma else "portable"


def sparse_attention(call: Call, form: str, budgets: Budgets) -> Tensor:
    fp8, tiles = FORMS[form]
    if call.k.stride(3) != 1 or call.v.stride(3) != 1:
        call = replace(call, k=call.k.contiguous(), v=call.v.contiguous())
    out, _ = call.empty_result()
    with launch.one_thread_in_the_interpreter:
        if (groups := launch.head_groups(call, fp8, tiles)) == 1:
            _launch(call, fp8, tiles, budgets, out)
        else:
            for heads, part in call.head_groups(groups):
                _launch(part, fp8, tiles, budgets._replace(words=budgets.words[:, heads]), out[:, :, heads])
    return out


def _launch(call: Call, fp8: bool, tiles: Tiles, budgets: Budgets, out: Tensor) -> None:
    audit = _exact_rows(call, budgets.phase)
    keys, means, facts = _summarised(call, regrouped(call, budgets.exact_ends), tiles)
    lists = _routed(call, keys, means, facts, audit.signals, tiles, budgets)
    packed = pack_keys_and_values(call, fp8, tiles, keys)
    _attend(call, packed, lists, out, fp8, tiles, is_mending=False)
    start(
        auditing.audit_heads, call.batch * call.heads,
        out, *out.stride()[:3], audit.rows, audit.exact, budgets.words, budgets.words.stride(0), lists.tiles,
        lists.counts, budgets.aim, budgets.forced_share, call.heads, call.queries, math.ceil(call.queries / tiles.rows),
        lists.first_summary, lists.tiles.shape[1], call.head_dim, audit.exact.shape[2], num_warps=8,
    )  # fmt: skip
    _attend(call, packed, lists, out, fp8, tiles, is_mending=True)
    start(
        auditing.audit_again, call.batch * call.heads,
        out, *out.stride()[:3], audit.rows, audit.exact, budgets.words, budgets.words.stride(0),
        call.heads, call.queries, call.head_dim, audit.exact.shape[2], num_warps=8,
    )  # fmt: skip


def _floats(call: Call, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=call.device)


def _key_mask(call: Call) -> tuple[Tensor | None, int, int, int]:
    mask = expanded_mask(call, "keys")
    return (None, 0, 0, 0) if mask is None else (mask, mask.stride(0), mask.stride(1), mask.stride(3))


def _exact_rows(call: Call, phase: int) -> Audit:
    q, k, v, slices, dim = call.q, call.k, call.v, call.batch * call.heads, padded_head_dim(call.head_dim)
    rows, parts = q.new_empty(AUDITED_ROWS, dtype=torch.int32), min(MOST_PARTS, math.ceil(call.keys / KEYS_IN_A_PART))
    partial, log_sums = _floats(call, slices, parts, AUDITED_ROWS, dim), _floats(call, slices, parts, AUDITED_ROWS)
    audit = Audit(rows, _floats(call, slices, AUDITED_ROWS, dim), _floats(call, slices * routing.SIGNALS.value))
    start(auditing.audit_rows, 1, rows, call.queries, phase, num_warps=4)
    start(
        auditing.audit_parts, slices * parts * AUDITED_ROWS // auditing.STRIP.value,
        q, *q.stride(), k, *k.stride(), v, *v.stride(), *_key_mask(call), rows, partial, log_sums,
        call.scale * LOG2_E, call.heads, call.group, call.keys, parts, call.head_dim, dim,
        num_warps=4, num_stages=1 if q.dtype == torch.float32 else 2,
    )  # fmt: skip
    start(auditing.audit_merge, len(audit.signals), partial, log_sums, audit.exact, audit.signals, parts, dim)
    return audit


def _summarised(call: Call, order: Tensor, tiles: Tiles) -> tuple[Regrouped, Tensor, Tensor]:
    """Also each tile's mean key and its facts."""
    k, v, slices, dim = call.k, call.v, len(order), padded_head_dim(call.head_dim)
    count = math.ceil(call.keys / tiles.keys)
    groups = count * tiles.keys // routing.GROUP.value
    slots = (count + math.ceil(groups / tiles.keys)) * tiles.keys
    mask = torch.full((call.batch, call.kv_heads, 1, slots), -math.inf, dtype=torch.float32, device=call.device)
    keys = Regrouped(order, k.new_empty((slices, groups, dim)), v.new_empty((slices, groups, dim)), mask)
    means, facts = k.new_empty((slices, count, dim)), _floats(call, slices, count, routing.FACTS.value)
    start(
        routing.route_summaries, slices * count,
        k, *k.stride(), v, *v.stride(), *_key_mask(call), *keys, means, facts,
        call.kv_heads, call.keys, slots, call.head_dim, dim, tiles.keys, num_warps=1,
    )  # fmt: skip
    return keys, means, facts


def _routed(
    call: Call, keys: Regrouped, means: Tensor, facts: Tensor, signals: Tensor, tiles: Tiles, budgets: Budgets
) -> TileLists:
    q, order, (_, count, dim), width = call.q, keys.order, means.shape, keys.mask.shape[3] // tiles.keys
    strip = math.gcd(tiles.rows, 128)
    strips, blocks = (call.batch * call.heads * math.ceil(call.queries / rows) for rows in (strip, tiles.rows))
    masses, summary_biases = _floats(call, strips, count), _floats(call, blocks, (width - count) * tiles.keys)
    start(
        routing.route_masses, strips, q, *q.stride(), order, means, facts, masses, call.scale * LOG2_E,
        2.0 if budgets.forced_share else PEAK, call.heads, call.group, call.queries,
        call.head_dim, dim, tiles.keys, strip, num_warps=4, num_stages=1 if q.dtype == torch.float32 else 2,
    )  # fmt: skip
    lists, counts = order.new_empty((blocks, width)), order.new_empty(blocks)
    turns, most_tiles = torch.empty_like(counts, dtype=torch.int8), max(256, 1 << (count - 1).bit_length())
    start(
        routing.route_lists, blocks,
        masses, facts, signals, budgets.words, budgets.words.stride(0), lists, counts, turns, summary_biases,
        budgets.aim * RISK_PER_ERROR, budgets.forced_share, call.heads, call.group, call.queries,
        exact_tokens(call.keys, budgets.exact_ends), width, tiles.keys, tiles.rows, strip, most_tiles,
        num_warps=min(8, most_tiles // 256),
    )  # fmt: skip
    query_order = order if call.group == 1 else order.repeat_interleave(call.group, 0)
    return TileLists(lists, counts, query_order, count, summary_biases, turns.argsort(stable=True).int())


def _attend(
    call: Call, packed: Packed, lists: TileLists, out: Tensor, fp8: bool, tiles: Tiles, is_mending: bool
) -> None:
    q, alarm = call.q, launch.unread_alarm(call.device) if call.alarm is None else call.alarm
    if tiles.specialised:
        launch.attend_on_hopper(call, packed, out, alarm, fp8, tiles, lists, persistent=is_mending)
    elif tiles.mma:
        attend_with_mma(call, packed, (out, None), alarm, fp8, tiles, lists)
    else:
        start(
            listed.attend_listed, len(lists.counts),
            q, *q.stride(), packed.k, packed.v, packed.metadata, packed.rotation, out, *out.stride()[:2], alarm,
            *lists, lists.tiles.shape[1], call.scale * LOG2_E, call.heads, call.group, call.queries,
            call.head_dim, packed.k.shape[1], tiles.rows, tiles.keys, num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
