"""Where Inductor and Triton keep compiled code: outside the temp folder, so that it survives a restart."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import pickle
import shutil
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from ..runtime.held import HeldGlobal
from ..runtime.storage import report_unwritable
from ..runtime.torch_private import private

MOST_BYTES = 4 * 2**30
INDUCTOR_VARIABLE, TRITON_VARIABLE = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
DAMAGE = (OSError, ImportError, EOFError, SyntaxError, UnicodeError, pickle.UnpicklingError, json.JSONDecodeError)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


_variables = {
    name: HeldGlobal(functools.partial(os.environ.get, name), functools.partial(_set_variable, name))
    for name in (INDUCTOR_VARIABLE, TRITON_VARIABLE)
}


class CompileCache:
    """One short-named folder for each combination of versions: Windows ends a path at 260 characters."""

    def __init__(self, parent: Path) -> None:
        self.folder = parent / hashlib.sha256(_versions().encode()).hexdigest()[:6]
        self._rebuilt = False
        try:
            self._trim(parent)
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / "used").touch()
            self._usable = True
        except OSError as error:  # torch's own place in the temp folder will do.
            self._usable = False
            report_unwritable(error)

    def place(self) -> str:
        """The folder that Inductor writes to now."""
        return os.environ.get(INDUCTOR_VARIABLE) or private("default_cache_dir")()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, folder in ((INDUCTOR_VARIABLE, self.folder), (TRITON_VARIABLE, self.folder / "t")):
                if self._usable and not set_by_user(name):
                    stack.enter_context(_variables[name].held_at(str(folder)))
            yield

    def rebuild_after(self, error: BaseException) -> bool:
        """Empties the cache if the error may come from damage to it. True at most once."""
        if self._rebuilt or not self._usable or set_by_user(INDUCTOR_VARIABLE) or not self.looks_damaged(error):
            return False
        self._rebuilt = True
        shutil.rmtree(self.folder, ignore_errors=True)
        private("clear_caches")()
        return True

    def looks_damaged(self, error: BaseException | None) -> bool:
        while error is not None:
            if isinstance(error, DAMAGE) or str(self.folder) in str(error):
                return True
            error = getattr(error, "inner_exception", None) or error.__cause__
        return False

    def _trim(self, parent: Path) -> None:
        """Whole folders go, longest unused first and the current one last: their files refer to each other."""
        folders = [marker.parent for marker in sorted(parent.glob("*/used"), key=lambda path: path.stat().st_mtime)]
        sizes = {folder: _swept_size(folder) for folder in sorted(folders, key=self.folder.__eq__)}
        total = sum(sizes.values())
        for folder, size in sizes.items():
            if total > MOST_BYTES:
                shutil.rmtree(folder, ignore_errors=True)
                total -= size


def _swept_size(folder: Path) -> int:
    """Deletes the libraries that were cut short, as by a power cut. Loading one would end the process."""
    total = 0
    for directory, _, names in os.walk(folder):
        for path in (Path(directory, name) for name in names):
            with contextlib.suppress(OSError):  # Another ComfyUI may be compiling into it.
                if path.suffix == ".so" and not _is_whole_library(path):
                    path.unlink()
                total += path.stat().st_size
    return total


def _is_whole_library(path: Path) -> bool:
    """An ELF file ends in its table of sections. Other systems refuse a short library with an error."""
    with path.open("rb") as file:
        if not (header := file.read(64)).startswith(b"\x7fELF\x02") or len(header) < 64:
            return sys.platform != "linux"
        start, entry_size, entries = struct.unpack_from("<Q10xHH", header, 40)
        file.seek(start + entry_size * max(entries - 1, 0))
        return len(last := file.read(entry_size)) == entry_size and any(last)


def set_by_user(name: str) -> bool:
    """torch writes its own default into both variables when it first compiles."""
    value = _variables[name].unheld_value()
    return bool(value) and not _is_torchs_default(str(value))


@functools.cache  # Asked at the start of each step, while the GPU stands idle.
def _is_torchs_default(folder: str) -> bool:
    return Path(folder).is_relative_to(private("default_cache_dir")())


def _versions() -> str:
    versions = [sys.version, torch.__version__]
    for name in ("triton", "triton-windows"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(importlib.metadata.version(name))
    return " ".join(versions)


@functools.cache
def cache_in(parent: Path) -> CompileCache:
    """Opened, and so trimmed, once in a process."""
    return CompileCache(parent)
