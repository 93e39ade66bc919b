"""The conditions that the benchmark starts a ComfyUI in: how much of the card it has, and which caches."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from ..harness.server import Environment, Server, device_flags

# Gigabytes of the card that are left to ComfyUI.
VRAM = {"full": None, "dynamic": None, "dynamic-12": 12, "dynamic-24": 24}


@contextlib.contextmanager
def fresh_server(vram: str, environment: Environment | None = None) -> Iterator[Server]:
    flags = device_flags() or (["--highvram"] if vram == "full" else [])
    with (
        _card_held_to(VRAM[vram]),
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
def _card_held_to(gigabytes: int | None) -> Iterator[None]:
    """This process takes the rest, so ComfyUI really has no more."""
    ballast = []
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        if gigabytes is not None and (spare := torch.cuda.mem_get_info()[0] - gigabytes * 2**30) > 0:
            ballast.append(torch.empty(spare, dtype=torch.uint8, device="cuda"))
    try:
        yield
    finally:
        ballast.clear()
