"""Compares the results of two calls, a piece at a time, so that one of them can wait in the CPU's memory."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

PIECE = 2**21  # Elements.


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def on_host(value: Any) -> list[Tensor]:
    return [x.to("cpu", copy=True) for x in tensors_in(value)]


def not_finite(x: Tensor) -> Tensor:
    """Does it hold NaN or infinity? The answer stays on the device."""
    return ~torch.linalg.vector_norm(x, torch.inf).isfinite()


def are_equal(x: Tensor, other: Tensor) -> bool:
    return all(torch.equal(*pair) for pair in _pieces(x, other))


def distance(result: Any, expected: Any) -> float:
    """‖result − expected‖ / ‖expected‖ in the worst tensor. Infinite if shapes, or the places of NaN, differ."""
    worst = 0.0
    for ours, theirs in zip(tensors_in(result), tensors_in(expected), strict=True):
        if ours.shape != theirs.shape:
            return math.inf
        difference = size = 0.0
        for pair in _pieces(ours, theirs) if theirs.is_floating_point() else ():
            x, y = (piece.float() for piece in pair)
            if not torch.equal(x.isfinite(), y.isfinite()):
                return math.inf
            difference = math.hypot(difference, (x - y).nan_to_num_(0, 0, 0).norm().item())
            size = math.hypot(size, y.nan_to_num(0, 0, 0).norm().item())
        worst = max(worst, difference / max(size, 1e-30))
    return worst


def _pieces(x: Tensor, other: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Cut along the longest axis, and both on the device of `x`."""
    x, other = torch.atleast_1d(x, other)
    axis, count = x.shape.index(max(x.shape)), x.numel() // PIECE + 1
    for ours, theirs in zip(x.tensor_split(count, axis), other.tensor_split(count, axis), strict=True):
        yield ours, theirs.to(x.device)
