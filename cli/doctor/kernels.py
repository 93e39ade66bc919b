"""Findings about what runs: torch, Triton, Inductor and each backend, with the command that cures each."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..machine import Machine, numbers
from ..packages.plan import TRITONS, Plan, make_plan
from ..probing import Answer, probe
from ..shell import package_command
from .findings import Finding
from .folders import removal
from .installing import install_cure, reinstall_commands, without

Caches = Mapping[str, Path]  # By the variable that moves each.
CUDA_INDEX = "https://download.pytorch.org/whl/cu130"
CXX_COMMANDS = {
    "win32": "winget install Microsoft.VisualStudio.2022.BuildTools --override "
    '"--passive --add Microsoft.VisualStudio.Workload.VCTools --includeRecommended"\n'
    "Then start ComfyUI from the x64 Native Tools Command Prompt.",
    "darwin": "xcode-select --install",
    "linux": "sudo apt install g++",
}
# As SageAttention and CUDA say it.
NO_KERNEL = re.compile(r"SM\d+ kernel is not available|no kernel image is available|Unsupported CUDA architecture")
# By the start of a backend's name; the first match counts.
DISTRIBUTIONS = {
    "sage3": ("sageattn3",),
    "sage": ("sageattention",),
    "flash2": ("flash-attn",),
    "flash3": ("flash-attn-3", "fa3-fwd"),
    "flash4": ("flash-attn-4",),
}


def torch_finding(machine: Machine, answer: Answer) -> Finding:
    if answer.state == "absent":
        cure = "Run the doctor with the Python that starts ComfyUI; in a portable one, python_embeded\\python.exe."
        return Finding("problem", "torch", "this Python has none, so it is not ComfyUI's", cure)
    if answer.state != "works":
        return Finding("problem", "torch", _detail(answer), _reinstall_torch(machine))
    build = f"CUDA {machine.cuda}" if machine.cuda else f"ROCm {machine.rocm}" if machine.rocm else "no CUDA"
    detail = f"{machine.torch}, {build}"
    if not (machine.cuda or machine.rocm) and machine.device == "cpu" and shutil.which("nvidia-smi"):
        return Finding("problem", "torch", f"{detail}, although there is an NVIDIA driver", _reinstall_torch(machine))
    if numbers(machine.torch) < (2, 7):
        return Finding("problem", "torch", f"{detail}; SagePatch needs 2.7 or newer", _reinstall_torch(machine))
    if machine.generation >= 100 and numbers(machine.cuda) < (12, 8):
        return Finding("problem", "torch", f"{detail}; this GPU needs CUDA 12.8 or newer", _reinstall_torch(machine))
    if machine.generation >= 75 and numbers(machine.cuda) < (13,):
        detail += "; below CUDA 13 ComfyUI turns Comfy Kitchen's kernels off, which slows int8 and fp8 checkpoints most"
        cure = f"Update the NVIDIA driver to 580 or newer. {_reinstall_torch(machine)}"
        return Finding("problem", "torch", detail, cure)
    return Finding("ok", "torch", detail)


def _reinstall_torch(machine: Machine) -> str:
    if not (machine.generation or shutil.which("nvidia-smi")):
        return "Install torch again, as ComfyUI's README describes for your hardware."
    names = ("torch", "torchvision", "torchaudio")
    command = package_command("install", "--force-reinstall", *names, "--index-url", CUDA_INDEX)
    return f"Close ComfyUI and install a CUDA build (about 3 GB; for the RTX 20 series or newer):\n{command}"


def gpu_finding(machine: Machine) -> Finding:
    if machine.gpu:
        return Finding("ok", "GPU", machine.gpu)
    if machine.cuda and shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        cure = f"Update the NVIDIA driver, until this shows CUDA {machine.cuda} or newer:\nnvidia-smi"
        return Finding("problem", "GPU", "there is an NVIDIA driver, but torch finds no GPU", cure)
    return Finding("info", "GPU", f"none with CUDA, so models run on the {machine.device} device")


def kernel_findings(
    machine: Machine, answers: Mapping[str, Answer], backends: list[str], caches: Caches
) -> Iterator[Finding]:
    plan = make_plan(machine)
    triton = _triton(machine, plan, answers["triton"], caches)
    yield triton
    yield _inductor(machine, answers["inductor"], triton, caches)
    findings = {name: _backend(machine, plan, name, answers[name], triton, caches) for name in backends}
    for name, finding in findings.items():
        # One library's backends fare alike, and are one finding.
        alike = [other for other in backends if findings[other] == finding]
        if name == alike[0]:
            yield finding._replace(title=f"Backend {', '.join(alike)}")


def speed_finding(answers: Mapping[str, Answer], backends: list[str]) -> Finding:
    """A table of the backends that work. One that crashes would take the table with it."""
    (answer,) = probe([" ".join(["speeds", *(name for name in backends if answers[name].state == "works")])]).values()
    if answer.state != "works":
        return Finding("info", "Kernel speeds", f"they could not be measured: {answer.reason}")
    return Finding("ok", "Kernel speeds", f"{answer.reason}\n\n{answer.facts['invitation']}")


def _detail(answer: Answer) -> str:
    return "\n".join(filter(None, (answer.reason, answer.facts.get("output"))))


def _cache_cure(name: str, caches: Caches) -> str:
    """Empty unless the probe passes with empty caches."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        if probe([name], dict.fromkeys(caches, empty))[name].state != "works":
            return ""
    return f"It works with an empty cache. Close ComfyUI and run:\n{removal(*caches.values())}"


def _triton(machine: Machine, plan: Plan, answer: Answer, caches: Caches) -> Finding:
    wanted = next((package for package in plan.packages if package.name in TRITONS), None)
    if answer.state == "works":
        if wanted and wanted.version:
            detail = f"{answer.reason}, but this torch needs {wanted}"
            return Finding("problem", "Triton", detail, install_cure(machine))
        return Finding("ok", "Triton", answer.reason)
    if answer.state in ("unsuited", "untried") or (plan.refusal and answer.state == "absent"):
        return Finding("info", "Triton", answer.reason, plan.refusal if answer.state == "absent" else "")
    return Finding("problem", "Triton", _detail(answer), _triton_cure(machine, plan, answer, bool(wanted), caches))


def _triton_cure(machine: Machine, plan: Plan, answer: Answer, mismatched: bool, caches: Caches) -> str:
    windows, detail = machine.system == "win32", _detail(answer)
    if mismatched or plan.headers:
        return install_cure(machine)
    if answer.state == "broken" and (cure := _cache_cure("triton", caches)):
        return cure
    if not windows and (not machine.has_headers or "C compiler" in detail):
        packages = "gcc python{}.{}-dev".format(*machine.python)
        return f"Install a C compiler and Python's headers; on Debian or Ubuntu:\nsudo apt install {packages}"
    if "DLL load failed" in detail:
        return (
            "Update the Visual C++ runtime, and delete any older msvcp140.dll or vcruntime140*.dll beside python.exe:\n"
            "winget install Microsoft.VCRedist.2015+.x64"
        )
    if "CC" in os.environ:
        unset = "set CC=" if windows else "unset CC"
        return f"CC replaces Triton's usual compiler. Before starting ComfyUI, run:\n{unset}"
    present = [name for name in TRITONS if name in machine.packages]
    if plan.refusal:
        return "\n".join([plan.refusal, *[package_command("uninstall", *present)] * bool(present)])
    return f"Close ComfyUI and install it again:\n{reinstall_commands(machine, *present)}"


def _inductor(machine: Machine, answer: Answer, triton: Finding, caches: Caches) -> Finding:
    if answer.state != "broken":
        return Finding("ok" if answer.state == "works" else "info", "Inductor", answer.reason)
    if machine.device == "cuda" and triton.level != "ok":
        return Finding("info", "Inductor", "it needs Triton; until that works, Compile Model leaves blocks uncompiled")
    if "Cxx" in answer.reason or "is not found" in answer.reason:
        cure = f"Compiling for the CPU needs a C++ compiler:\n{CXX_COMMANDS.get(machine.system, CXX_COMMANDS['linux'])}"
    else:
        cure = (
            _cache_cure("inductor", caches)
            or "Compile Model leaves blocks uncompiled; all else works. Please report this."
        )
    return Finding("problem", "Inductor", _detail(answer), cure)


def _backend(machine: Machine, plan: Plan, name: str, answer: Answer, triton: Finding, caches: Caches) -> Finding:
    offered = next((package for package in plan.packages if package.backend == name), None)
    if answer.state == "works" and offered and "sageattention" in offered.replaces:
        detail = f"it runs, but version {machine.packages[offered.name]} is not the best build for this machine"
        return Finding("problem", "", detail, install_cure(machine))
    if answer.state == "works":
        return Finding("ok", "", answer.reason)
    if answer.state in ("unsuited", "untried"):
        return Finding("info", "", answer.reason)
    if name.startswith("triton") and triton.level != "ok":
        return Finding("info", "", "it needs a working Triton")
    if answer.state == "absent":
        return Finding("info", "", answer.reason, install_cure(machine) if offered else "")
    if "crashes" in answer.facts:
        command = removal(Path(answer.facts["crashes"]))
        return Finding("problem", "", answer.reason, f"To give every such backend another try:\n{command}")
    detail = _detail(answer)
    if NO_KERNEL.search(detail):
        detail = f"this build has no kernel for this GPU (sm{machine.generation})"
    return Finding("problem", "", detail, _backend_cure(machine, name, triton, caches))


def _backend_cure(machine: Machine, name: str, triton: Finding, caches: Caches) -> str:
    if name == "native":
        return _reinstall_torch(machine)
    if name.startswith("triton"):
        return f"Clear Triton's cache, and report this if it stays:\n{removal(caches['TRITON_CACHE_DIR'])}"
    if name == "kitchen":
        pin = "==".join(filter(None, ("comfy-kitchen", machine.packages.get("comfy-kitchen"))))
        return f"Install it again:\n{package_command('install', '--force-reinstall', '--no-deps', pin)}"
    known = next((names for start, names in DISTRIBUTIONS.items() if name.startswith(start)), (name,))
    if "sageattention" in known and triton.level == "problem":
        return f"It needs Triton, so cure that first. {triton.cure}"
    present = [distribution for distribution in known if distribution in machine.packages] or known[:1]
    if any(package.name in known for package in make_plan(without(machine, *present)).packages):
        return f"Close ComfyUI and replace it with a build that fits:\n{reinstall_commands(machine, *present)}"
    return f"Remove it; SagePatch works without it:\n{package_command('uninstall', *present)}"
