"""Dynamic VRAM applies a LoRA as it fetches a weight, which matters when a block is called again to check it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from ...compile_patches.paging import Stamps

PATCHERS = ("weight_lowvram_function", "bias_lowvram_function")


def patchers_of(layer: nn.Module) -> dict[str, Any]:
    return {name: patcher for name in PATCHERS if (patcher := getattr(layer, name, None)) is not None}


def stamps_of(layers: Sequence[nn.Module]) -> Stamps:
    """A call that pages a weight in gets the exact LoRA. Later ones get it rounded to the weight's dtype."""
    patched = [layer for layer in layers if patchers_of(layer)]
    return lambda: [getattr(layer, "_v_signature", None) for layer in patched]


def repeatable(fetch: Callable[..., Any]) -> Callable[..., Any]:
    """A prefetched weight that does not fit on the card waits in a buffer, and each fetch adds the LoRA to it."""

    def fetch_a_copy(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = vars(layer)
        if "_prefetch" not in state or state["_prefetch"].get("signature") is not None:
            return fetch(layer, *args, **kwargs)
        patchers = patchers_of(layer)
        state.update({name: functools.partial(_on_a_copy, patcher) for name, patcher in patchers.items()})
        try:
            return fetch(layer, *args, **kwargs)
        finally:
            state.update(patchers)

    return fetch_a_copy


def _on_a_copy(patcher: Callable[[Tensor], Tensor], weight: Tensor) -> Tensor:
    return patcher(weight.clone())
