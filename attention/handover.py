"""Runs one backend: hands it tensors that it can read safely, and returns a dense NHD result."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from .backends.base import Candidate, Limits, Operands, is_on_current_device, on_device_of
from .call import Call, Result
from .request import Request

OFFSET_LIMIT = 2**31
LARGEST_BATCH = 2**15  # As ComfyUI splits: a CUDA grid axis holds no more than 65,535.


def handed_layout(limits: Limits, request: Request) -> str:
    return request.layout if request.layout in limits.layouts else limits.layouts[0]


def bind(candidate: Candidate, like: Call, request: Request) -> Callable[[Call], Result]:
    """`run_candidate` for calls with the shapes, strides and alignment of this one, less what they do not need."""
    backend, variant = candidate
    limits = backend.limits_on(like.device)
    layout = handed_layout(limits, request)
    views = [x.transpose(1, 2) if layout == "HND" else x for x in (like.q, like.k, like.v)]
    is_small = like.batch <= LARGEST_BATCH and max(like.q.numel(), like.k.numel()) < OFFSET_LIMIT
    is_readable = request.permute_fix == "auto" and all(_is_readable(x, limits) for x in views)
    if not (is_small and is_readable and is_on_current_device(like.q)) or like.wants_lse:
        return functools.partial(run_candidate, candidate, request=request)
    shape = torch.Size((*like.q.shape[:3], like.v.shape[3]))
    dense = (shape, _dense_strides(shape), 0, like.q.dtype)

    def launch(call: Call) -> Result:
        q, k, v = call.q, call.k, call.v
        if layout == "HND":
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out, _ = backend.run(Operands(q, k, v, layout), call, variant)
        if layout == "HND":
            out = out.transpose(1, 2)
        if (out.shape, out.stride(), out.storage_offset(), out.dtype) == dense:
            return out, None
        return _as_promised(out, None, call)

    return launch


def run_candidate(candidate: Candidate, call: Call, request: Request) -> Result:
    if call.batch > LARGEST_BATCH:
        return _run_in_batch_halves(candidate, call, request)
    limits = candidate.backend.limits_on(call.device)
    if not limits.offsets_64_bit and max(call.q.numel(), call.k.numel()) >= OFFSET_LIMIT:
        if call.kv_heads > 1:
            return run_in_head_groups(candidate, call, request, 2)
        if call.batch > 1:
            return _run_in_batch_halves(candidate, call, request)
        if candidate.backend.name != "native":
            raise OverflowError("one head alone passes 32-bit offsets")

    layout = handed_layout(limits, request)
    q, k, v = call.q, call.k, call.v
    if layout == "HND":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    dense = request.permute_fix == "always"
    q, k, v = _readable(q, limits, dense), _readable(k, limits, dense), _readable(v, limits, dense)
    with on_device_of(q):
        out, lse = candidate.backend.run(Operands(q, k, v, layout), call, candidate.variant)
    return _as_promised(out.transpose(1, 2) if layout == "HND" else out, lse, call)


def _as_promised(out: Tensor, lse: Tensor | None, call: Call) -> Result:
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
    if _is_readable(x, limits):
        return x
    if (strides := _without_idle_strides(x.shape, x.stride())) != x.stride():
        return _readable(x.as_strided(x.shape, strides), limits, always_dense)
    return _dense(x)


def _is_readable(x: Tensor, limits: Limits) -> bool:
    if limits.any_strides:
        return True
    reach = _reach_of_aligned_rows(x.shape, x.stride(), x.element_size())
    return x.data_ptr() % 16 == 0 and reach < (math.inf if limits.offsets_64_bit else OFFSET_LIMIT)


def _without_idle_strides(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    """An axis of size 1 may have any stride. Inductor in torch 2.7 gives it 0, which kernels refuse."""
    span = max((size * stride for size, stride in zip(shape, strides, strict=True) if size > 1), default=1)
    outer = (stride if size > 1 else span for size, stride in zip(shape[:3], strides, strict=False))
    return *outer, strides[3]


@functools.lru_cache(1024)
def _reach_of_aligned_rows(shape: torch.Size, strides: tuple[int, ...], element_size: int) -> float:
    """The largest offset; infinite unless rows are dense, distinct and a multiple of 16 bytes apart."""
    *outer, channel_stride = strides
    per_16_bytes = 16 // element_size
    # No copy can align the rows of an odd head size, and backends that take one pad it themselves.
    rows_aligned = shape[3] % per_16_bytes != 0 or not any(stride % per_16_bytes for stride in outer)
    if channel_stride != 1 or not all(outer) or not rows_aligned:
        return math.inf
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _dense(x: Tensor) -> Tensor:
    """Stricter than `contiguous`, which keeps a storage offset and any stride on an axis of size 1."""
    if not x.is_contiguous() or x.storage_offset():
        return x.clone(memory_format=torch.contiguous_format)
    return x if x.stride() == _dense_strides(x.shape) else x.view(-1).view(x.shape)


@functools.lru_cache(1024)
def _dense_strides(shape: torch.Size) -> tuple[int, ...]:
    return tuple(shape[axis + 1 :].numel() for axis in range(len(shape)))
