"""The cache folder, and JSON files in it that are safe to share, damage or lose."""

import contextlib
import hashlib
import json
import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

log = logging.getLogger("sagepatch")
_reported_unwritable: set[Path] = set()


def cache_folder() -> Path:
    if chosen := os.environ.get("SAGEPATCH_CACHE"):
        return Path(chosen).expanduser()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return (Path(base) if base else Path.home() / ".cache") / "sagepatch"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Readers see the old file or the new one, never a part. A failure is logged once and is no error."""
    scratch = None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, scratch = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
        with open(descriptor, "w", encoding="utf-8") as file:
            json.dump(content, file, indent=1)
        os.replace(scratch, path)
    except OSError as error:
        if scratch:
            with contextlib.suppress(OSError):
                os.unlink(scratch)
        report_unwritable(error)


def report_unwritable(error: OSError) -> None:
    if (folder := cache_folder()) not in _reported_unwritable:
        _reported_unwritable.add(folder)
        log.warning(
            "SagePatch cannot write to %s (%s), so it will measure and compile again after each restart. "
            "Set SAGEPATCH_CACHE to a folder that you can write to.",
            folder,
            error.strerror,
        )
