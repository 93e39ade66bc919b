"""Finds a ComfyUI for the demo, the benchmark and the tests. Needs only the standard library."""

import os
import sys
from pathlib import Path

from .errors import CommandError

PACK = Path(__file__).resolve().parents[1]
INSTALLER = PACK / "install.bat"  # With cli/install. The Registry bans installers, so its archive has neither.


def workshop() -> Path:
    """Holds what the set-up downloads, apart from the cache, which is safe to delete."""
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return (Path(base) if base else Path.home() / ".cache") / "sagepatch-dev"


def is_comfyui(folder: Path) -> bool:
    return (folder / "main.py").is_file() and (folder / "comfy" / "sd.py").is_file()


def find_comfyui(python: str = sys.executable) -> Path:
    """COMFYUI_DIR, else the ComfyUI that the pack sits in, else the pinned one, fetched with `python`'s pip."""
    if named := os.environ.get("COMFYUI_DIR"):
        if not is_comfyui(Path(named)):
            raise CommandError(f"COMFYUI_DIR is {named}, which holds no ComfyUI. Name the folder with main.py in it.")
        return Path(named).resolve()
    pinned = workshop() / "ComfyUI-0.30.0"
    if found := next(filter(is_comfyui, (*PACK.parents, pinned)), None):
        return found
    if not INSTALLER.exists():
        raise CommandError("No ComfyUI was found. Set COMFYUI_DIR to the folder with its main.py.")
    from .install.pinned_comfyui import fetch_comfyui

    return fetch_comfyui(pinned, python)
