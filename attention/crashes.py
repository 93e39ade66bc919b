"""Remembers the backends that took a process down, so that the next start leaves them out."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from ..runtime import storage
from ..runtime.environment import describe_device
from ..runtime.errors import describe, is_gpu_fault
from .backends import NATIVE
from .backends.base import Backend


def _prefix(backend: Backend, device: torch.device) -> Path:
    """Another build, torch or GPU gets a fresh chance."""
    key = storage.digest(describe_device(device), backend.build())[:8]
    return storage.cache_folder() / "crashes" / f"{backend.name}-{key}"


def _own_marker(backend: Backend, device: torch.device) -> Path:
    return Path(f"{_prefix(backend, device)}-{os.getpid()}-{threading.get_ident() % 10**6}.json")


def suspect(backend: Backend, device: torch.device, what_happened: str, certain: bool = False) -> None:
    if backend is not NATIVE:
        storage.write_json(_own_marker(backend, device), {"what_happened": what_happened, "certain": certain})


@contextlib.contextmanager
def watched(backend: Backend, device: torch.device) -> Iterator[None]:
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
        suspect(backend, device, "the process ended during its trial")
        faulted = False
        try:
            yield
        except Exception as error:
            if faulted := is_gpu_fault(error):
                suspect(backend, device, f"its trial crashed the GPU ({describe(error)})", certain=True)
            raise
        finally:
            if not faulted:
                _remove(marker)


def earlier_crash(backend: Backend, device: torch.device) -> str | None:
    prefix, strikes = _prefix(backend, device), 0
    with contextlib.suppress(OSError):
        for marker in sorted(prefix.parent.glob(f"{prefix.name}-*.json")):
            with contextlib.suppress(Timeout), FileLock(marker.with_suffix(".lock"), timeout=0):
                entry = storage.read_json(marker)
                if what_happened := entry.get("what_happened"):
                    strikes += 1
                    if entry.get("certain") or strikes >= backend.strikes:
                        return f"it is left out because {what_happened}; to try it again, delete {marker} and restart"
    return None


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
