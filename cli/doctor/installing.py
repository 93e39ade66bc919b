"""The commands that install what a machine lacks: the installer's, or pip's where this copy has no installer."""

import sys
from dataclasses import replace

from ..comfyui import INSTALLER
from ..machine import Machine
from ..packages.plan import make_plan
from ..shell import own_command, package_command


def install_cure(machine: Machine) -> str:
    click = f"double-click {INSTALLER}, or " if machine.system == "win32" and INSTALLER.exists() else ""
    return f"Close ComfyUI, then {click}run:\n{_commands(machine)}"


def reinstall_commands(machine: Machine, *names: str) -> str:
    removing = [package_command("uninstall", *names)] * bool(names)
    installing = _commands(without(machine, *names)) or package_command("install", "--no-deps", *names)
    return "\n".join([*removing, installing])


def without(machine: Machine, *names: str) -> Machine:
    return replace(machine, packages={name: version for name, version in machine.packages.items() if name not in names})


def _commands(machine: Machine) -> str:
    if INSTALLER.exists():
        return own_command("install")
    plan, lines = make_plan(machine), []
    for package in plan.packages:
        source = "==".join(filter(None, (package.name, package.version)))
        if package.download:
            source = f"{package.download.url}#sha256={package.download.sha256}"
        lines += [package_command("uninstall", *package.replaces)] * bool(package.replaces)
        lines.append(package_command("install", "--no-deps", source))
    if plan.headers:
        lines.append(f"Then unzip {plan.headers.url} into {sys.base_exec_prefix}")
    return "\n".join(lines)
