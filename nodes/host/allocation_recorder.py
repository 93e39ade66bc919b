"""Newer ComfyUI records a model call's GPU allocations, and replays them at later steps. One-off work must stay out."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ...runtime.current import with_current

_lock = threading.Lock()
_paused_threads: set[int] = set()


def recorder_known() -> contextlib.AbstractContextManager[None]:
    """Surrounds a model call, so that one-off work inside can pause the recorder."""
    return with_current(pause_recorder=_paused) if _recorder() else contextlib.nullcontext()


def abandon_recording() -> None:
    """A failed allocation spoils a recording for good. The next model call then begins a new one."""
    if recorder := _recorder():
        recorder.cleanup_malloc_graph()


def _recorder() -> Any:
    module = sys.modules.get("comfy.model_prefetch")
    return module if hasattr(module, "MALLOC_GRAPHS") else None


@contextlib.contextmanager
def _paused() -> Iterator[None]:
    """The pause is a flag, which Kitchen or ComfyUI would lower at the end of a pause of their own inside ours.

    They leave alone a recording that is not active, so it is marked as that meanwhile.
    """
    recorder = _recorder()
    recording = recorder.MALLOC_GRAPHS.get(threading.get_ident())
    is_active = recording is not None and recording._comfy_active
    with recorder.pause_malloc_graph(), _no_recording_begins(recorder):
        if is_active:
            recording._comfy_active = False
        try:
            yield
        finally:
            if is_active:
                recording._comfy_active = True


@contextlib.contextmanager
def _no_recording_begins(recorder: Any) -> Iterator[None]:
    """The model itself begins it, and so would do inside the pause when the whole model is compiled and checked."""
    thread = threading.get_ident()
    with _lock:
        enabled = getattr(recorder.malloc_graph_enabled, "own", recorder.malloc_graph_enabled)

        def unless_paused(device: Any) -> bool:
            return threading.get_ident() not in _paused_threads and enabled(device)

        vars(unless_paused)["own"], recorder.malloc_graph_enabled = enabled, unless_paused
        _paused_threads.add(thread)
    try:
        yield
    finally:
        with _lock:
            _paused_threads.discard(thread)
            if not _paused_threads:
                recorder.malloc_graph_enabled = enabled
