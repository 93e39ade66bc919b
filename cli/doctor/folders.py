"""Findings about the disk: other copies of the pack, and the caches."""

import contextlib
import importlib.metadata
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..comfyui import PACK
from ..shell import package_command, typed
from .findings import Finding

WINDOWS = sys.platform == "win32"
LONGEST_CACHE_PATH = 90  # Inductor adds up to about 170 characters, and Windows allows 260.


def copy_findings(custom_nodes: Iterable[Path]) -> Iterator[Finding]:
    """Whichever copy ComfyUI imports first serves every node, so an update of the other changes nothing."""
    cures: dict[Path, str] = {}
    for folder in custom_nodes:
        for copy in sorted(folder.glob("*")):
            if _is_pack(copy) and not copy.name.endswith(".disabled"):
                move = typed(["move" if WINDOWS else "mv", copy, f"{copy}.disabled"])
                cures.setdefault(copy.resolve(), f"To keep the copy named above, switch this one off:\n{move}")
    for distribution in importlib.metadata.distributions(name="sagepatch"):
        if _is_pack(copy := Path(str(distribution.locate_file("sagepatch")))):
            uninstall = package_command("uninstall", "sagepatch")
            cures.setdefault(copy.resolve(), f"To keep the copy named above, remove this one:\n{uninstall}")
    for copy, cure in cures.items():
        if copy != PACK:
            yield Finding("problem", "A second copy of SagePatch", f"{copy}; only the first to load is used", cure)


def _is_pack(folder: Path) -> bool:
    return os.path.isfile(folder / "attention" / "op.py") and os.path.isdir(folder / "compile_patches")


def compiler_caches(own_cache: Path) -> dict[str, Path]:
    """By the variable that moves each."""
    defaults = {
        "TRITON_CACHE_DIR": Path(os.environ.get("TRITON_HOME") or os.path.expanduser("~"), ".triton", "cache"),
        "TORCHINDUCTOR_CACHE_DIR": own_cache / "c",
    }
    return {variable: Path(os.environ.get(variable) or default) for variable, default in defaults.items()}


def removal(*folders: Path) -> str:
    return typed([*(["rmdir", "/s", "/q"] if WINDOWS else ["rm", "-rf"]), *folders])


def cache_findings(own_cache: Path) -> Iterator[Finding]:
    triton, inductor = compiler_caches(own_cache).items()
    # SAGEPATCH_CACHE may name a folder that holds other things too.
    yield _cache("Cache of timings", "SAGEPATCH_CACHE", own_cache, [own_cache / "plans", own_cache / "crashes"])
    yield _cache("Cache of Triton's kernels", *triton, [triton[1]])
    yield _cache("Cache of compiled blocks", *inductor, [inductor[1]])


def _cache(title: str, variable: str, folder: Path, parts: list[Path]) -> Finding:
    if not _is_writable(folder):
        return Finding("problem", title, f"{folder} cannot be written to", _move(variable))
    if WINDOWS and variable != "SAGEPATCH_CACHE" and len(str(folder)) > LONGEST_CACHE_PATH:
        return Finding("problem", title, f"files in {folder} can exceed the limit of 260 characters", _move(variable))
    if not (parts := [part for part in parts if part.is_dir()]):
        return Finding("ok", title, f"empty ({folder})")
    detail = f"{sum(map(_size, parts)) / 2**20:.1f} MiB in {folder}"
    return Finding("ok", title, detail, f"To clear it, close ComfyUI and run:\n{removal(*parts)}")


def _move(variable: str) -> str:
    name = variable.partition("_")[0].lower()
    if WINDOWS:
        return f'Move it, then start ComfyUI anew:\nsetx {variable} "%USERPROFILE%\\{name}-cache"'
    return f'Move it, in the shell that starts ComfyUI:\nexport {variable}="${{HOME}}/{name}-cache"'


def _is_writable(folder: Path) -> bool:
    """By trying, since Windows does not answer os.access for folders."""
    trial = next(filter(os.path.exists, (folder, *folder.absolute().parents)), folder) / f".sagepatch-{os.getpid()}"
    try:
        trial.mkdir()
        trial.rmdir()
    except OSError:
        return False
    return True


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
