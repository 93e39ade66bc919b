"""Copies a call's arguments, and compares a compiled result with the eager one."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

# Rounding, and a quantised attention kernel's answer to it, stay under 1%; the known miscompilations are at 100%.
TOLERANCE = 0.03


def copied(value: Any, tensors: bool = True) -> Any:
    """Copies plain containers, and the tensors in them if asked: blocks add to their inputs in place."""
    if isinstance(value, Tensor):
        return value.clone() if tensors else value
    if type(value) in (list, tuple):
        return type(value)(copied(item, tensors) for item in value)
    if type(value) is dict:  # Options and caches: the tensors in them are read, and may be large.
        return {key: copied(item, tensors=False) for key, item in value.items()}
    return value


def write_back(inputs: Iterable[Any], copies: Iterable[Any]) -> None:
    """Undoes what a call wrote to its inputs."""
    for given, copy in zip(inputs, copies, strict=True):
        if given is not copy and not torch.equal(given, copy):
            given.copy_(copy)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def mismatch(compiled: Any, eager: Any) -> str | None:
    """How the two results differ, if by more than rounding."""
    for ours, theirs in zip(tensors_in(compiled), tensors_in(eager), strict=True):
        if ours.shape != theirs.shape:
            return "has another shape"
        if not theirs.is_floating_point() or not theirs.numel():
            continue
        if theirs.element_size() == 1:  # torch has no arithmetic for fp8.
            ours, theirs = ours.bfloat16(), theirs.bfloat16()
        if not torch.equal(ours.isfinite(), theirs.isfinite()):
            return "holds NaN or infinity"
        difference = _norm((ours - theirs).nan_to_num_(0, 0, 0))
        if difference > TOLERANCE * (size := _norm(theirs.nan_to_num(0, 0, 0))):
            return f"is {difference / max(size, 1e-30):.0%} off"
    return None


def _norm(x: Tensor) -> float:
    return torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)).item()
