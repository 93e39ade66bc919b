"""What the installer and the doctor know about this interpreter, as plain data."""

import importlib.metadata
import platform
import re
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .probing import Answer

PACKAGES = (
    "torchvision", "torchaudio", "triton", "triton-windows", "pytorch-triton", "sageattention", "sageattn3",
    "flash-attn", "flash-attn-3", "fa3-fwd", "flash-attn-4", "comfy-kitchen", "kernels", "diffusers", "xfuser",
)  # fmt: skip


@dataclass(frozen=True)
class Machine:
    system: str  # As sys.platform.
    python: tuple[int, int]
    kind: str = "venv"  # "portable", "Desktop", "venv", "conda", "standalone", or "system": the OS manages it.
    architecture: str = "x86_64"
    torch: str = ""
    cuda: str = ""  # Of torch's build, which is what a wheel must match. The driver's does not count.
    rocm: str = ""
    device: str = "cpu"
    gpu: str = ""
    generation: int = 0  # Of the newest NVIDIA GPU: 86 for sm86.
    packages: Mapping[str, str] = field(default_factory=dict)
    triton_for_torch: str = ""  # The version that torch itself asks for, as it does on Linux.
    has_headers: bool = True  # On Windows, the import library too.


def survey(torch: Answer) -> Machine:
    architecture = platform.machine().lower()
    return Machine(
        system=sys.platform,
        python=sys.version_info[:2],
        kind=_kind(),
        architecture="x86_64" if architecture == "amd64" else architecture,
        packages={name: version for name in PACKAGES if (version := _version(name))},
        triton_for_torch=_triton_for_torch(),
        has_headers=has_headers(),
        **(torch.facts if torch.state == "works" else {}),
    )


def numbers(version: str) -> tuple[int, ...]:
    """(2, 10, 0) for 2.10.0a0+cu130."""
    release = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, release[0].split("."))) if release else ()


def header_folders() -> dict[str, Path]:
    """Where Triton looks for the two folders that an embedded Python lacks."""
    return {"include": Path(sysconfig.get_path("include")), "libs": Path(sys.base_exec_prefix, "libs")}


def has_headers() -> bool:
    library = "python{}{}.lib".format(*sys.version_info)
    homes = (sys.exec_prefix, sys.base_exec_prefix, Path(sys.executable).parent)
    has_library = sys.platform != "win32" or any(Path(home, "libs", library).is_file() for home in homes)
    return has_library and (header_folders()["include"] / "Python.h").is_file()


def _kind() -> str:
    prefix = Path(sys.prefix)
    if prefix.name == "python_embeded":
        return "portable"
    # Desktop keeps its environment beside the user's folders, and ComfyUI's code elsewhere.
    beside_nodes = (prefix.parent / "custom_nodes").is_dir() and not (prefix.parent / "main.py").exists()
    if Path(sys.base_prefix).name == "standalone-env" or (prefix.name == ".venv" and beside_nodes):
        return "Desktop"
    if sys.prefix != sys.base_prefix:
        return "venv"
    if Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED").exists():
        return "system"
    return "conda" if (prefix / "conda-meta").is_dir() else "standalone"


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name) or ""
    except importlib.metadata.PackageNotFoundError:
        return ""


def _triton_for_torch() -> str:
    requirements = (_version("torch") and importlib.metadata.requires("torch")) or []
    pins = (re.match(r"triton ?\(?[=~]=([\d.]+)\)? ?(;|$)", requirement) for requirement in requirements)
    return next((pin[1] for pin in pins if pin), "")
