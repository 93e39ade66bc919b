"""Finds the running ComfyUI, and judges the flags and variables that matter to this pack."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..comfyui import PACK, is_comfyui
from .findings import Finding

WHEEL_LOADER = "load_sagepatch.py"  # As docs/install.md names it.
# Only these are ever shown: other flags can hold paths, addresses and keys.
FLAGS = {
    "--use-sage-attention": "every diffusion model gets SagePatch's attention, unless SAGEPATCH_LAUNCH_FLAG is off",
    "--use-flash-attention": "models without the node use FlashAttention, unchecked",
    "--use-split-cross-attention": "slow, and breaks compiled blocks apart unless the attention node is used",
    "--use-quad-cross-attention": "slow, and breaks compiled blocks apart unless the attention node is used",
    "--force-upcast-attention": "asks for attention in fp32",
    "--force-fp32": "models run in fp32, which most fast kernels refuse",
    "--fp32-unet": "models run in fp32, which most fast kernels refuse",
    "--cpu": "the GPU is not used, so only `native` runs",
    "--directml": "only `native` runs",
    "--lowvram": "weights are moved at each step, which compiling cannot speed up",
    "--novram": "weights are moved at each step, which compiling cannot speed up",
    "--disable-all-custom-nodes": "SagePatch is not loaded unless --whitelist-custom-nodes names it",
}
ACCUMULATION = "fp16 accumulation is on, which can overflow; the FP16 Accumulation Guard node turns it off for a model"
VARIABLES = (
    "SAGEPATCH_LAUNCH_FLAG", "TRITON_INTERPRET", "TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE",
    "CUDA_VISIBLE_DEVICES", "CUDA_PATH", "CC", "CXX",
)  # fmt: skip


class Running(NamedTuple):
    code: Path
    arguments: tuple[str, ...]
    custom_nodes: Path


def running_comfyui() -> Running | None:
    """The one that started the doctor, else one that loads this very copy, else one that loads a wheel."""
    try:
        import psutil  # It comes with ComfyUI.
    except ImportError:
        return None

    def servers(processes: Iterator["psutil.Process"]) -> Iterator[Running]:
        for process in processes:
            with contextlib.suppress(psutil.Error, OSError):
                words = process.cmdline()
                place = next((place for place, word in enumerate(words) if word.endswith("main.py")), None)
                if place and is_comfyui(code := Path(process.cwd(), words[place]).parent):
                    arguments = tuple(part for word in words[place + 1 :] for part in _split(word))
                    base = next(iter(_values(arguments, "--base-directory")), code)
                    yield Running(code, arguments, Path(process.cwd(), base, "custom_nodes"))

    others = list(servers(psutil.process_iter()))
    with_this_copy = (server for server in others if PACK in map(Path.resolve, server.custom_nodes.glob("*")))
    with_loader = (server for server in others if (server.custom_nodes / WHEEL_LOADER).is_file())
    return next(itertools.chain(servers(iter(psutil.Process().parents())), with_this_copy, with_loader), None)


def _split(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("--") else [word]


def _values(arguments: tuple[str, ...], flag: str) -> list[str]:
    following = arguments[arguments.index(flag) + 1 :] if flag in arguments else ()
    return list(itertools.takewhile(lambda word: not word.startswith("--"), following))


def launch_findings(running: Running | None) -> Iterator[Finding]:
    if running is None:
        yield Finding("info", "Launch flags", "ComfyUI is not running. Run this while it is, to have them checked.")
    else:
        lines = [f"{flag}: {effect}" for flag, effect in FLAGS.items() if flag in running.arguments]
        features = _values(running.arguments, "--fast")
        if "--fast" in running.arguments and (not features or "fp16_accumulation" in features):
            lines.append(f"--fast: {ACCUMULATION}")
        yield Finding("info" if lines else "ok", "Launch flags", "\n".join(lines) or "none that affects SagePatch")
    if settings := [f"{name}={os.environ[name]}" for name in VARIABLES if name in os.environ]:
        yield Finding("info", "Environment variables", ", ".join(settings))
