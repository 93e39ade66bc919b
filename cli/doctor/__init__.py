"""`sagepatch doctor`: what works on this machine, what does not, and the command that cures it."""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..comfyui import PACK, is_comfyui
from ..machine import survey
from ..probing import probe
from .findings import Finding, as_text
from .folders import cache_findings, compiler_caches, copy_findings
from .kernels import gpu_finding, kernel_findings, speed_finding, torch_finding
from .launch import launch_findings, running_comfyui
from .redaction import redacted
from .server import server_findings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, with the text and the findings")
    parser.add_argument("--server-facts", type=json.loads, help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> int:
    if sys.stderr.isatty():
        print("Trying each kernel; the first time takes a minute or two ...", file=sys.stderr, flush=True)
    examined = examine(options.server_facts)
    findings = [found._replace(detail=redacted(found.detail), cure=redacted(found.cure)) for found in examined]
    text = as_text(findings)
    print(json.dumps({"text": text, "findings": [found._asdict() for found in findings]}) if options.json else text)
    return 0


def examine(server_facts: Mapping[str, Any] | None) -> Iterator[Finding]:
    running = running_comfyui()
    basics = probe(["torch", "pack"])
    machine = survey(basics["torch"])
    # Unresolved, for a clone that is linked into custom_nodes.
    around = [*PACK.parents, *Path(sys.argv[0]).absolute().parents]
    named = [Path(folder) for folder in [os.environ.get("COMFYUI_DIR")] if folder]
    comfyui = running.code if running else next(filter(is_comfyui, [*named, *around]), None)

    yield Finding("ok", "SagePatch", f"{_own_version()} in {PACK}")
    custom_nodes = [folder for folder in around if folder.name == "custom_nodes"]
    custom_nodes += [running.custom_nodes] if running else [comfyui / "custom_nodes"] if comfyui else []
    yield from copy_findings(custom_nodes)
    if comfyui:
        yield Finding("ok", "ComfyUI", f"{_version_in(comfyui / 'comfyui_version.py')} in {comfyui}")
    yield Finding("ok", "System", platform.platform())
    yield Finding("ok", "Python", f"{platform.python_version()}, {machine.kind}, {sys.executable}")
    yield torch_finding(machine, basics["torch"])
    yield Finding("ok", "Packages", ", ".join(map(" ".join, machine.packages.items())) or "none that SagePatch can use")
    if basics["torch"].state == "works":
        yield gpu_finding(machine)
        if (pack := basics["pack"]).state == "works":
            backends, cache = pack.facts["backends"], Path(pack.facts["cache"])
            answers = probe(["triton", "inductor", *backends])
            yield from kernel_findings(machine, answers, backends, compiler_caches(cache))
            if machine.device == "cuda":
                yield speed_finding(answers, backends)
            yield from cache_findings(cache)
        else:
            yield Finding("problem", "Loading SagePatch", pack.reason, "Update ComfyUI, and install SagePatch again.")
    yield from launch_findings(running)
    if server_facts:
        yield from server_findings(server_facts, running)


def _own_version() -> str:
    if not (PACK / "pyproject.toml").exists():  # A wheel has none.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version("sagepatch")
    return _version_in(PACK / "pyproject.toml")


def _version_in(file: Path) -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r'^_*version_* = "(.+)"', file.read_text(encoding="utf-8"), re.MULTILINE):
            return found[1]
    return "of unknown version"
