"""Runs one backend: hands it tensors that it can read safely, and returns a dense NHD result."""

import contextlib

import torch
from torch import Tensor

from .backends.base import Candidate, Limits, Operands
from .call import Call, Result
from .request import Request

OFFSET_LIMIT = 2**31


def handed_layout(limits: Limits, request: Request) -> str:
    return request.layout if request.layout in limits.layouts else limits.layouts[0]


def run_candidate(candidate: Candidate, call: Call, request: Request) -> Result:
    limits = candidate.backend.limits_on(call.device)
    if not limits.offsets_64_bit and max(call.q.numel(), call.k.numel()) >= OFFSET_LIMIT:
        if call.kv_heads > 1:
            return run_in_head_groups(candidate, call, request, 2)
        if call.batch > 1:
            return _run_in_batch_halves(candidate, call, request)
        if candidate.backend.name != "native":
            raise OverflowError("one head alone passes 32-bit offsets")

    layout = handed_layout(limits, request)
    q, k, v = (
        _readable(x if layout == "NHD" else x.transpose(1, 2), limits, request.permute_fix == "always")
        for x in (call.q, call.k, call.v)
    )
    # Triton launches on the current device, and Sage changes it without changing it back.
    with torch.cuda.device(call.device) if call.q.is_cuda else contextlib.nullcontext():
        out, lse = candidate.backend.run(Operands(q, k, v, layout), call, candidate.variant)
    if layout == "HND":
        out = out.transpose(1, 2)
    if out.shape != (*call.q.shape[:3], call.v.shape[3]) or (call.wants_lse and lse is None):
        raise RuntimeError(f"it returned shape {tuple(out.shape)} and {'no' if lse is None else 'an'} LSE")
    return _dense(out.to(call.q.dtype)), None if lse is None else _dense(lse.float())


def run_in_head_groups(candidate: Candidate, call: Call, request: Request, groups: int) -> Result:
    out, lse = call.empty_result()
    for heads, part in call.head_groups(groups):
        out[:, :, heads], part_lse = run_candidate(candidate, part, request)
        if lse is not None and part_lse is not None:
            lse[:, heads] = part_lse
    return out, lse


def _run_in_batch_halves(candidate: Candidate, call: Call, request: Request) -> Result:
    out, lse = call.empty_result()
    for entries in (slice(call.batch // 2), slice(call.batch // 2, None)):
        out[entries], part_lse = run_candidate(candidate, call.batch_part(entries), request)
        if lse is not None and part_lse is not None:
            lse[entries] = part_lse
    return out, lse


def _readable(x: Tensor, limits: Limits, always_dense: bool) -> Tensor:
    if always_dense:
        return _dense(x)
    if limits.any_strides:
        return x
    *outer, channel_stride = x.stride()
    per_16_bytes = 16 // x.element_size()
    # No copy can align the rows of an odd head size, and backends that take one pad it themselves.
    rows_aligned = x.shape[3] % per_16_bytes != 0 or not any(stride % per_16_bytes for stride in outer)
    reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    safe = channel_stride == 1 and all(outer) and rows_aligned and x.data_ptr() % 16 == 0
    return x if safe and (limits.offsets_64_bit or reach < OFFSET_LIMIT) else _dense(x)


def _dense(x: Tensor) -> Tensor:
    """Stricter than `contiguous`, which keeps a storage offset and any stride on an axis of size 1."""
    if not x.is_contiguous() or x.storage_offset():
        return x.clone(memory_format=torch.contiguous_format)
    return x.view(-1).view(x.shape) if 1 in x.shape else x
