"""Who wrote a function: ComfyUI, a library, we, or another node pack."""

import functools
import inspect
import sys
from pathlib import Path
from typing import Any

COMFYUI = ("comfy", "comfy_extras", "comfy_kitchen", "comfy_aimdo")
TRUSTED = frozenset({*COMFYUI, "sagepatch", "torch", *sys.stdlib_module_names})


def origins(code: Any) -> list[tuple[str, str]]:
    """The module and the file of a callable, and of each that it is known to wrap."""
    code = getattr(code, "__func__", code)
    if isinstance(code, functools.partial | functools.partialmethod):
        return [origin for part in (code.func, *code.args) if callable(part) for origin in origins(part)]
    names = getattr(code, "__globals__", None) or getattr(sys.modules.get(type(code).__module__), "__dict__", {})
    wrapped = vars(code).get("__wrapped__") if inspect.isfunction(code) else None
    return [(names.get("__name__", ""), names.get("__file__") or ""), *(origins(wrapped) if wrapped else ())]


def _foreign_files(code: Any) -> list[Path]:
    """ComfyUI names the modules in comfy_extras by their path."""
    files = (Path(file) for name, file in origins(code) if name.partition(".")[0] not in TRUSTED)
    return [file for file in files if {"site-packages", "dist-packages", "comfy_extras"}.isdisjoint(file.parts)]


def is_trusted(code: Any) -> bool:
    """Is it ComfyUI's, ours or a library's?"""
    return not _foreign_files(code)


def author(code: Any) -> str:
    if not (files := _foreign_files(code)):
        return "another node"
    parts = files[0].parts
    return parts[parts.index("custom_nodes") + 1] if "custom_nodes" in parts[:-1] else files[0].name or "another node"


def model_files(network: object) -> tuple[str, ...]:
    """The modules that define a network's class, and those of ComfyUI's model code that they draw on in turn."""
    cls: Any = type(network)
    return _files_of(cls)


@functools.cache
def _files_of(network: type) -> tuple[str, ...]:
    found = [name for name in dict.fromkeys(cls.__module__ for cls in network.__mro__) if name in sys.modules]
    for name in found:
        for value in list(vars(sys.modules[name]).values()):
            source = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
            if str(source).startswith("comfy.ldm.") and source in sys.modules and source not in found:
                found.append(source)
    return tuple(found)
