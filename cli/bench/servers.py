"""The conditions that the benchmark starts a ComfyUI in: how much of the card it has, and which caches."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from ..harness.server import Environment, Server, device_flags


class Vram(NamedTuple):
    dynamic: bool  # ComfyUI's default. Otherwise --highvram.
    gigabytes: float | None = None  # How much of the card is left to ComfyUI.


VRAM = {"full": Vram(False), "dynamic": Vram(True), "dynamic-12": Vram(True, 12), "dynamic-24": Vram(True, 24)}


@contextlib.contextmanager
def fresh_server(vram: Vram, environment: Environment | None = None) -> Iterator[Server]:
    flags = device_flags() or ([] if vram.dynamic else ["--highvram"])
    with (
        _card_held_to(vram.gigabytes),
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder), flags, environment) as server,
    ):
        yield server


@contextlib.contextmanager
def empty_caches() -> Iterator[Environment]:
    """Inductor's cache moves with the temp folder. Naming it would turn off Compile Model's own cache."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        moved = ("SAGEPATCH_CACHE", "TRITON_HOME", "CUDA_CACHE_PATH", "TMPDIR")
        yield {**dict.fromkeys(moved, folder), "TORCHINDUCTOR_CACHE_DIR": None, "TRITON_CACHE_DIR": None}


@contextlib.contextmanager
def _card_held_to(gigabytes: float | None) -> Iterator[None]:
    """This process takes the rest, so ComfyUI really has no more."""
    ballast = []
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        if gigabytes is not None and (spare := torch.cuda.mem_get_info()[0] - int(gigabytes * 2**30)) > 0:
            ballast.append(torch.empty(spare, dtype=torch.uint8, device="cuda"))
    try:
        yield
    finally:
        ballast.clear()
