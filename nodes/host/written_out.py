"""Comfy Kitchen's ops that gain from fusing with their neighbours, written out so that the compiler sees into them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import comfy.quant_ops
import torch
from torch import Tensor

from ...compile_patches.fusible import fusible
from ...runtime.held import held_attribute
from .products.int8 import kitchen_has_cuda

Function = Callable[..., Any]
_kitchen: Any = getattr(comfy.quant_ops, "ck", None)


@fusible(lambda x, rotations: torch.ops.comfy_kitchen.apply_rope1(x, rotations))
def rotated(x: Tensor, rotations: Tensor) -> Tensor:
    """`rotations` ends in a 2 x 2 matrix for each pair of channels."""
    if x.ndim == 4 and rotations.shape[1] == 1 and rotations.shape[2] != 1:
        # Heads come first. Stored token by token, cuDNN's output is in the next layer's order and needs no copy.
        return rotated(x.transpose(1, 2), rotations.transpose(1, 2)).contiguous().transpose(1, 2)
    (even, odd), (for_even, for_odd) = x.unflatten(-1, (-1, 1, 2)).float().unbind(-1), rotations.float().unbind(-1)
    # It rounds as Kitchen does. Narrowed after flattening, it would be stored in fp32 first.
    return torch.addcmul(for_even * even, for_odd, odd).to(x.dtype).flatten(-2)


def _fits(x: Tensor, rotations: Tensor) -> bool:
    """Kitchen has rules of its own for the rest, such as rotations for more tokens than there are."""
    if rotations.ndim != x.ndim + 2 or 2 * rotations.shape[-3] != x.shape[-1] or rotations.dtype == torch.float64:
        return False
    return all(ours == 1 or ours == theirs for ours, theirs in zip(rotations.shape[:-3], x.shape[:-1], strict=True))


def _rope(kitchens: Function) -> Function:
    """It takes one or two tensors, then the rotations."""

    def apply_rope(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not torch.compiler.is_dynamo_compiling() or not all(_fits(x, args[-1]) for x in args[:-1]):
            return kitchens(*args, **kwargs)
        results = tuple(rotated(x, args[-1]) for x in args[:-1])
        return results[0] if len(results) == 1 else results

    return apply_rope


@fusible(lambda x, name, *rest: getattr(torch.ops.comfy_kitchen, name)(x, *rest))
def modulated(x: Tensor, name: str, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """A norm without weights and its modulation, rounded once, as by Kitchen's CUDA kernel."""
    norm = torch.nn.functional.rms_norm if name == "rms_adaln" else torch.nn.functional.layer_norm
    return (norm(x.float(), x.shape[-1:], eps=eps) * (1 + scale.float()) + shift.float()).to(x.dtype)


def _adaln(name: str, kitchens: Function) -> Function:
    def adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6, *more: Any, **named: Any) -> Tensor:
        if more or named or not torch.compiler.is_dynamo_compiling():
            return kitchens(x, scale, shift, eps, *more, **named)
        return modulated(x, name, scale, shift, eps)

    return adaln


WRAPPERS: dict[str, Callable[[Function], Function]] = {
    "apply_rope": _rope,
    "apply_rope1": _rope,
    **{name: functools.partial(_adaln, name) for name in ("adaln", "rms_adaln")},
}
_held = {name: held_attribute(_kitchen, name) for name in WRAPPERS if hasattr(_kitchen, name)}


@functools.cache  # Graphs are guarded on the very function.
def _wrapped(name: str, kitchens: Function) -> Function:
    return WRAPPERS[name](kitchens)


@contextlib.contextmanager
def while_tracing() -> Iterator[None]:
    """Uncompiled calls still go to Kitchen, so the verdict compares the two."""
    with contextlib.ExitStack() as stack:
        for name, held in _held.items():
            # Wan's long rows fuse badly: with Kitchen's CUDA kernel its step is 1% faster.
            if name != "apply_rope1" or not kitchen_has_cuda():
                stack.enter_context(held.held_at(_wrapped(name, held.unheld_value())))
        yield
