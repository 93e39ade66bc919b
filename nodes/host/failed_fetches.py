"""An error in dynamic VRAM's pager leaves a layer half fetched, and a retry would compute with that weight."""

from collections.abc import Callable
from typing import Any

import torch
from comfy_aimdo import model_vbar
from torch import nn

from .paged_loras import patchers_of

SPOILT = "sagepatch_spoilt"


def undone_on_error(fetch: Callable[..., Any]) -> Callable[..., Any]:
    def fetch_or_undo(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        prefetch = vars(layer).get("_prefetch")
        if prefetch is not None and SPOILT in prefetch:
            raise torch.OutOfMemoryError("Video memory ran out while a LoRA was added. Use a smaller size.")
        try:
            return fetch(layer, *args, **kwargs)
        except Exception:
            if prefetch is None:
                _forget_fetch(layer)
            elif patchers_of(layer) and prefetch["signature"] is not None and not prefetch["resident"]:
                # A new fetch would overwrite the buffer in which the block's other weights wait.
                vars(layer)["_v_signature"], prefetch[SPOILT] = None, True
            raise

    return fetch_or_undo


def _forget_fetch(layer: Any) -> None:
    """The host would take what is left for a prefetch, and it marks pages as loaded before it adds their LoRA."""
    if (left := vars(layer).pop("_prefetch", None)) is None:
        return
    layer._v_signature = None
    for patcher in patchers_of(layer).values():
        patcher.clear_prepared()
    if left["signature"] is not None:
        model_vbar.vbar_unpin(layer._v)
