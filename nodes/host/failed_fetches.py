"""An error in dynamic VRAM's pager leaves a layer half fetched, and a retry would compute with that weight."""

import contextlib
import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from comfy_aimdo import model_vbar
from torch import nn

from ...runtime.errors import is_out_of_memory
from .paged_loras import patchers_of

SPOILT = "sagepatch_spoilt"


def undone_on_error(fetch: Callable[..., Any]) -> Callable[..., Any]:
    def fetch_or_undo(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        prefetch = vars(layer).get("_prefetch")
        if prefetch is not None and SPOILT in prefetch:
            raise prefetch[SPOILT]()
        try:
            return fetch(layer, *args, **kwargs)
        except Exception as error:
            if prefetch is None:
                _forget_fetch(layer)
            elif patchers_of(layer) and prefetch["signature"] is not None and not prefetch["resident"]:
                # A new fetch would overwrite the buffer in which the block's other weights wait.
                vars(layer)["_v_signature"], prefetch[SPOILT] = None, _maker_of(error)
            raise

    return fetch_or_undo


def _maker_of(error: Exception) -> Callable[[], Exception]:
    """The error itself would keep the tensors of its traceback."""
    return functools.partial(torch.OutOfMemoryError if is_out_of_memory(error) else RuntimeError, str(error))


def _forget_fetch(layer: Any) -> None:
    """The host would take what is left for a prefetch, and it marks pages as loaded before it adds their LoRA."""
    if (left := vars(layer).pop("_prefetch", None)) is None:
        return
    layer._v_signature = None
    for patcher in patchers_of(layer).values():
        patcher.clear_prepared()
    if left["signature"] is not None:
        model_vbar.vbar_unpin(layer._v)


@contextlib.contextmanager
def shortages_in_loras_raised() -> Iterator[None]:
    """The host's LoRA code logs any error and goes on without the LoRA. Its log line is the only place to notice."""
    thread = threading.get_ident()

    def raise_shortage(record: logging.LogRecord) -> bool:
        in_a_lora = record.thread == thread and record.levelno == logging.ERROR and "weight_adapter" in record.pathname
        if in_a_lora and _handling_a_shortage():
            raise  # Naming the error here would tie it, and its tensors, into a cycle.
        return True

    logging.root.addFilter(raise_shortage)
    try:
        yield
    finally:
        logging.root.removeFilter(raise_shortage)


def _handling_a_shortage() -> bool:
    error = sys.exc_info()[1]
    return error is not None and is_out_of_memory(error)
