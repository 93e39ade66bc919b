"""What to install on a machine: a pure function of its description."""

import re
from dataclasses import dataclass

from ..machine import Machine, numbers
from . import catalogue
from .catalogue import Download

TRITONS = ("triton", "triton-windows", "pytorch-triton")  # All of them own the folder `triton`.


@dataclass(frozen=True)
class Package:
    name: str
    version: str  # As pip reads it after `==`. Empty for the newest.
    backend: str  # Its trial proves the install.
    replaces: tuple[str, ...] = ()
    download: Download | None = None  # Otherwise it comes from the package index.
    skipped_by: str = ""  # The flag that leaves it out, if it is optional.

    def __str__(self) -> str:
        return f"{self.name} {self.version or '(the newest)'}"


@dataclass(frozen=True)
class Plan:
    packages: tuple[Package, ...] = ()
    headers: Download | None = None
    notes: tuple[str, ...] = ()
    refusal: str = ""  # Why nothing is installed here, and what still works.


def make_plan(machine: Machine, sage: bool = True, fa3: bool = True) -> Plan:
    if refusal := _refusal(machine):
        return Plan(refusal=refusal)
    windows = machine.system == "win32"
    outcomes = [_windows_triton(machine) if windows else _linux_triton(machine)]
    if sage:
        outcomes.append(_sage(machine))
    if fa3 and not windows and machine.generation == 90:
        outcomes.append(_fa3(machine))
    if not windows and not machine.has_headers:
        package = "python{}.{}-dev".format(*machine.python)
        outcomes.append(f"Triton needs Python's headers. Install them from your system's packages ({package}).")
    return Plan(
        packages=tuple(outcome for outcome in outcomes if isinstance(outcome, Package)),
        headers=catalogue.HEADERS[machine.python] if windows and not machine.has_headers else None,
        notes=tuple(outcome for outcome in outcomes if isinstance(outcome, str)),
    )


def _refusal(machine: Machine) -> str:
    native = "SagePatch still works, with the `native` backend."
    both = "SagePatch still works, with the `native` backend and, where ComfyUI has it for this GPU, `kitchen`."
    torch = numbers(machine.torch)[:2]
    if not machine.torch:
        return "This Python has no torch, so it is not ComfyUI's. Run this with the Python that starts ComfyUI."
    if machine.system == "darwin":
        return f"Triton and SageAttention do not run on Apple hardware. {native}"
    if machine.rocm:
        return f"This torch is for AMD GPUs, and these kernels are for NVIDIA's. {both}"
    if not machine.cuda:
        return (
            f"torch {machine.torch} is a build without CUDA. {native} "
            "If you have an NVIDIA GPU, install a CUDA build of torch first; `kitchen` needs that too."
        )
    if not machine.generation:
        return f"torch finds no NVIDIA GPU. {native} If you have one, update its driver; `kitchen` needs that too."
    if machine.generation < 80:
        works = both if machine.generation >= 75 else native
        return f"Triton 3.3 and newer need an RTX 30 series GPU or newer, and this is sm{machine.generation}. {works}"
    if machine.generation >= 100 and numbers(machine.cuda) < (12, 8):
        return f"This GPU needs a torch built for CUDA 12.8 or newer, and this one has {machine.cuda}. Update torch."
    if torch < min(catalogue.TRITON_WINDOWS):
        return f"torch {machine.torch} is too old for these kernels. Update it to 2.7 or newer. {both}"
    if machine.kind == "system":
        return f"Your operating system manages this Python's packages. Run ComfyUI in a virtual environment. {both}"
    if machine.system != "win32":
        return ""
    if machine.architecture != "x86_64":
        return f"The Windows builds that this installer knows are for x86-64, not {machine.architecture}. {both}"
    if not machine.has_headers and machine.python not in catalogue.HEADERS:
        return (
            "Triton needs Python's headers, and no archive of them is known for Python {}.{}. ".format(*machine.python)
            + f"Copy the folders `include` and `libs` from a full install of that Python into this one. {both}"
        )
    return ""


def _installed(machine: Machine, *names: str) -> tuple[str, ...]:
    return tuple(name for name in names if name in machine.packages)


def _windows_triton(machine: Machine) -> Package | str:
    """A torch newer than the catalogue gets the Triton that it asks for on Linux, or the newest. The trial decides."""
    major, minor = numbers(machine.torch)[:2]
    asked_for = machine.triton_for_torch and "{}.{}.*".format(*numbers(machine.triton_for_torch))
    wanted, present = catalogue.TRITON_WINDOWS.get((major, minor), asked_for), _installed(machine, *TRITONS)
    if present == ("triton-windows",) and numbers(version := machine.packages[present[0]])[:2] == numbers(wanted)[:2]:
        return f"triton-windows {version} already matches this torch."
    return Package("triton-windows", wanted, "triton_int8", present)


def _linux_triton(machine: Machine) -> Package | str:
    wanted, present = machine.triton_for_torch, _installed(machine, *TRITONS)
    if not wanted:
        return "This torch names no released Triton, so Triton is left as it is."
    if numbers(version := machine.packages.get("triton", ""))[:2] == numbers(wanted)[:2]:
        return f"triton {version} already matches this torch."
    return Package("triton", wanted, "triton_int8", present)


def _sage(machine: Machine) -> Package | str:
    cuda = numbers(machine.cuda)
    left_out = "SageAttention is left out: {}. SagePatch's own kernels do not need it."
    if machine.system != "win32":
        return left_out.format("version 2 has no prebuilt wheel for Linux")
    if machine.generation not in catalogue.SAGE_GENERATIONS:
        return left_out.format(f"its wheels hold no kernel for sm{machine.generation}")
    too_old = numbers(machine.torch) < catalogue.SAGE_OLDEST_TORCH or cuda < catalogue.SAGE_OLDEST_CUDA
    if too_old or cuda[0] not in catalogue.SAGE:
        return left_out.format(f"no wheel with a known hash fits torch {machine.torch} with CUDA {machine.cuda}")
    wanted, download = catalogue.SAGE[cuda[0]]
    if (present := machine.packages.get("sageattention")) and not _sage_is_outdone(present, wanted, machine):
        return f"sageattention {present} is already installed, and is kept."
    return Package("sageattention", wanted, "sage", _installed(machine, "sageattention"), download, "--no-sage")


def _sage_is_outdone(present: str, wanted: str, machine: Machine) -> bool:
    """A version 2 that the user compiled took long to build, and may be tuned for this machine."""

    def age(version: str) -> tuple[tuple[int, ...], int]:
        post = re.search(r"post(\d+)", version)
        return numbers(version), int(post[1]) if post else 0

    if not (built_for := re.search(r"\+cu(\d+)\dtorch([\d.]+)(andhigher)?", present)):
        return numbers(present) < (2,)
    its_torch, ours = numbers(built_for[2])[:2], numbers(machine.torch)[:2]
    fits = int(built_for[1]) == numbers(machine.cuda)[0] and (its_torch <= ours if built_for[3] else its_torch == ours)
    return not fits or age(present) < age(wanted)


def _fa3(machine: Machine) -> Package | str:
    if present := _installed(machine, "flash-attn-3", "fa3-fwd"):
        return f"FlashAttention-3 is already installed, as {present[0]}."
    too_old = numbers(machine.torch) < catalogue.FA3_OLDEST_TORCH
    if too_old or numbers(machine.cuda)[0] != 13 or machine.architecture != "x86_64":
        return "FlashAttention-3 is left out: its wheel needs x86-64 and torch 2.10 or newer with CUDA 13."
    return Package("fa3-fwd", catalogue.FA3_FWD, "flash3", skipped_by="--no-fa3")
