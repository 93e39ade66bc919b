"""Kernels from the Hugging Face Hub, through the `kernels` library.

They are remote code: `auto` never picks them, and nothing is fetched until the user names one.
"""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from ...runtime.errors import describe
from .base import Backend, LibraryError, gpu_problems, import_library
from .flash import Flash3
from .sage import Sage
from .sage3 import Sage3

# `kernels` takes a list of trusted repositories from 0.17, and brings a huggingface-hub beside which transformers 4,
# and so ComfyUI, does not start.
HOW_TO_INSTALL = 'run `pip install "kernels>=0.17" "transformers>=5"` with ComfyUI\'s Python'


@contextlib.contextmanager
def _hub_offline() -> Iterator[None]:
    """`kernels` has no argument for this."""
    constants: Any = importlib.import_module("huggingface_hub.constants")
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


class FromHub(Backend):
    automatic = False
    repository: str
    version: int
    _loaded: ModuleType | None = None

    def library(self) -> ModuleType:
        if self._loaded is None:
            self._loaded = self._load()
        return self._loaded

    def _load(self) -> ModuleType:
        kernels = import_library(HOW_TO_INSTALL, "kernels")
        source = f"{self.repository} (version {self.version})"
        # Naming the repository as trusted also spares the online publisher check.
        load = functools.partial(
            kernels.get_kernel, self.repository, version=self.version, trust_remote_code=[self.repository]
        )
        # The cache first: that works offline, and keeps the code that was fetched when the version's branch moves.
        with contextlib.suppress(Exception), _hub_offline():
            return load()
        try:
            return load()
        except FileNotFoundError as error:
            raise LibraryError(
                f"{source} has no build for this system, GPU and torch {torch.__version__} ({describe(error)}); "
                "the Hub has none for Windows"
            ) from error
        except Exception as error:
            raise LibraryError(
                f"{source} could not be loaded ({describe(error)}); its first use needs the internet and kernels 0.17"
            ) from error


class SageHub(FromHub, Sage):
    name = "sage_hub"
    repository, version = "SageAttention/sage-attention", 3

    def _is_version_2(self) -> bool:
        return True

    def device_problems(self, device: torch.device) -> list[str]:
        return gpu_problems(device, (80, 86, 89, 90, 120), "an NVIDIA GPU of the RTX 30 series or newer")


class SageBlackwellHub(FromHub, Sage3):
    name = "sage_blackwell_hub"
    repository, version = "SageAttention/sage-blackwell", 1


class Flash3Hub(FromHub, Flash3):
    name = "flash3_hub"
    repository, version = "kernels-community/flash-attn3", 1
