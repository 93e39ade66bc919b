"""Remembers the backends that took a process down, so that the next start leaves them out.

A process that was closed leaves the same trace as one that crashed. So a strike of uncertain cause is cleared when the
same work succeeds, and keeps the backend out only for a while.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from ..runtime import storage
from ..runtime.environment import describe_device
from ..runtime.errors import describe, is_gpu_fault
from .backends import NATIVE
from .backends.base import Backend

FIRST_BAN_SECONDS, BAN_GROWTH = 3600, 24  # An hour; with each further strike a day, 24 days, and so on.


def _prefix(backend: Backend, device: torch.device) -> Path:
    """Another build, torch or GPU gets a fresh chance."""
    key = storage.digest(describe_device(device), backend.build())[:8]
    return storage.cache_folder() / "crashes" / f"{backend.name}-{key}"


def _own_marker(backend: Backend, device: torch.device) -> Path:
    return Path(f"{_prefix(backend, device)}-{os.getpid()}-{threading.get_ident() % 10**6}.json")


def suspect(backend: Backend, device: torch.device, what_happened: str, certain: bool = False, work: str = "") -> None:
    if backend is not NATIVE:
        entry = {"what_happened": what_happened, "certain": certain, "work": work}
        storage.write_json(_own_marker(backend, device), entry)


@contextlib.contextmanager
def watched(backend: Backend, device: torch.device, work: object = "") -> Iterator[None]:
    """Keeps a marker on disk for as long as the body runs, locked so that others can tell it from a crash."""
    if backend is NATIVE:  # Nothing could take its place.
        yield
        return
    marker = _own_marker(backend, device)
    with contextlib.ExitStack() as stack:
        try:
            marker.parent.mkdir(parents=True, exist_ok=True)
            stack.callback(_remove, marker.with_suffix(".lock"))
            stack.enter_context(FileLock(marker.with_suffix(".lock")))
        except OSError as error:
            storage.report_unwritable(error)
        suspect(backend, device, "the process ended during its self-test", work=repr(work))
        faulted = False
        try:
            yield
        except Exception as error:
            if faulted := is_gpu_fault(error):
                suspect(backend, device, f"its self-test crashed the GPU ({describe(error)})", certain=True)
            raise
        finally:
            if not faulted:
                _remove(marker)
    for earlier, entry in _strikes(backend, device):
        if entry.get("work") == repr(work):
            _remove(earlier)


def earlier_crash(backend: Backend, device: torch.device) -> str | None:
    if not (strikes := _strikes(backend, device)):
        return None
    marker, entry = max(strikes, key=lambda strike: (bool(strike[1].get("certain")), strike[1]["time"]))
    excess = len(strikes) - backend.strikes
    if entry.get("certain"):
        return f"it is left out because {entry['what_happened']}; to try it again, delete {marker} and restart"
    if excess >= 0 and time.time() - entry["time"] < FIRST_BAN_SECONDS * BAN_GROWTH**excess:
        return f"it is left out for now because {entry['what_happened']}; to try it again, delete {marker} and restart"
    return None


def _strikes(backend: Backend, device: torch.device) -> list[tuple[Path, dict[str, Any]]]:
    """The markers that no running process holds."""
    prefix, strikes = _prefix(backend, device), []
    for marker in prefix.parent.glob(f"{prefix.name}-*.json"):
        with contextlib.suppress(Timeout, OSError), FileLock(marker.with_suffix(".lock"), timeout=0):
            if (entry := storage.read_json(marker)).get("what_happened"):
                strikes.append((marker, {**entry, "time": marker.stat().st_mtime}))
    return strikes


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
