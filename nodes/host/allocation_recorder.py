"""Newer ComfyUI records a step's GPU allocations and replays them. Work that happens only once must stay out."""

import contextlib
import threading
from collections.abc import Iterator

import comfy.model_prefetch


class _PerThread(threading.local):
    paused = False


_state = _PerThread()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """The host's pause does not nest, and a check can happen inside a compiling block."""
    pause = getattr(comfy.model_prefetch, "pause_malloc_graph", None)
    if pause is None or _state.paused:
        yield
        return
    _state.paused = True
    try:
        with pause():
            yield
    finally:
        _state.paused = False
