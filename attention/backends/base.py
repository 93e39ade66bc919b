"""What a backend declares. Its refusals are the one source for selection, errors, reports and tests."""

import contextlib
import importlib
import os
from collections.abc import Container
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.errors import describe
from ...runtime.torch_private import current_gpu, raw_stream
from ..call import Call, Result
from ..precision import Precision

_STAY = contextlib.nullcontext()
HALF_DTYPES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Limits:
    """The defaults are the narrowest, so that a forgotten declaration refuses a call and never drops an argument."""

    layouts: tuple[str, ...]  # The first is the one used unless the user names another.
    head_dims: Container[int]
    dtypes: tuple[torch.dtype, ...] = HALF_DTYPES
    masks: bool = False
    causal: str = "never"  # "square": only with as many keys as queries; "any": anchored top-left, as in SDPA.
    lse: bool = False
    gqa: bool = False
    value_dim_may_differ: bool = False
    only_self_attention: bool = False
    fewest_keys: int = 1
    keys_multiple_of: int = 1
    side_streams: bool = False
    any_strides: bool = False  # Otherwise rows must be dense and aligned to 16 bytes.
    offsets_64_bit: bool = False


class Operands(NamedTuple):
    """Q, K and V as a kernel is handed them."""

    q: Tensor
    k: Tensor
    v: Tensor
    layout: str


class LibraryError(Exception):
    """A backend's library cannot be used; the message says why and what to do."""


class Backend:
    name: str
    limits: Limits
    automatic = True  # May `auto` pick it?
    needs_gpu = True
    sets_alarm = False
    cure = "install another build of it"  # For a failed self-test.
    strikes = 1  # Crashes of uncertain cause after which it is left out for a while.

    def grade(self, device: torch.device) -> Precision:
        raise NotImplementedError

    def run(self, operands: Operands, call: Call, variant: str) -> Result:
        """The output in the operands' layout, and the LSE if the call wants it. Never writes to an operand."""
        raise NotImplementedError

    def library(self) -> ModuleType:
        """The imported library; raises LibraryError."""
        return torch

    def device_problems(self, device: torch.device) -> list[str]:
        """Why this device will not do, judged without the library."""
        return []

    def library_problems(self, device: torch.device) -> list[str]:
        """Why the library, which imports, will not do."""
        return []

    def variants(self, call: Call) -> tuple[str, ...]:
        """The ways in which it can run this call. The plan times each."""
        return ("",)

    def problems(self, device: torch.device) -> list[str]:
        """Why this machine cannot run the backend at all."""
        if problems := self.device_problems(device):
            return problems
        try:
            self.library()
        except LibraryError as error:
            return [str(error)]
        return self.library_problems(device)

    def limits_on(self, device: torch.device) -> Limits:
        return self.limits

    def build(self) -> str:
        """Tells two builds of the library apart, also when their versions are equal."""
        library = self.library()
        changed = int(os.stat(library.__file__).st_mtime) if library.__file__ else 0
        return f"{getattr(library, '__version__', '')}@{changed}"

    def refusals(self, call: Call) -> list[str]:
        """Every reason why it cannot take this call."""
        limits = self.limits_on(call.device)
        objections = {
            f"takes no {str(call.q.dtype).removeprefix('torch.')}": call.q.dtype not in limits.dtypes,
            f"takes no head size {call.head_dim}": call.head_dim not in limits.head_dims,
            "needs V's head size to equal Q's": call.v.shape[3] != call.head_dim and not limits.value_dim_may_differ,
            "takes no mask": call.mask is not None and not limits.masks,
            "has no causal mode": call.causal and limits.causal == "never",
            "is causal only with as many keys as queries": (
                call.causal and limits.causal == "square" and call.queries != call.keys
            ),
            "returns no LSE": call.wants_lse and not limits.lse,
            "needs as many K heads as Q heads": call.group > 1 and not limits.gqa,
            "takes only self-attention": limits.only_self_attention and call.queries != call.keys,
            f"needs at least {limits.fewest_keys} keys": call.keys < limits.fewest_keys,
            f"is right only for a multiple of {limits.keys_multiple_of} keys": call.keys % limits.keys_multiple_of != 0,
            "runs on the default CUDA stream only": not limits.side_streams and on_side_stream(call.device),
        }
        return [reason for reason, holds in objections.items() if holds]


class Candidate(NamedTuple):
    backend: Backend
    variant: str

    @property
    def name(self) -> str:
        return f"{self.backend.name}/{self.variant}" if self.variant else self.backend.name


def import_library(cure: str, *names: str) -> ModuleType:
    """The first of these modules that is installed. A broken install can raise anything."""
    for name in names:
        try:
            return importlib.import_module(name)
        except Exception as error:
            absent = isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
            if not absent:
                raise LibraryError(f"{name} is installed but fails to import ({describe(error)}); {cure}") from error
    raise LibraryError(f"{names[0]} is not installed; {cure}")


def interpreted(device: torch.device) -> bool:
    """Does Triton's interpreter stand in for a GPU?"""
    return device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"


def on_side_stream(device: torch.device) -> bool:
    return device.type == "cuda" and raw_stream(device.index) != 0


def is_on_current_device(x: Tensor) -> bool:
    return not x.is_cuda or x.get_device() == current_gpu()


def on_device_of(x: Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, and Sage makes its input's current without changing it back."""
    return torch.cuda.device(x.get_device()) if x.is_cuda and x.get_device() != current_gpu() else _STAY


def nvidia_generation(device: torch.device) -> int:
    """86 for sm86; 0 for anything but an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def gpu_problems(device: torch.device, generations: Container[int], cards: str) -> list[str]:
    generation = nvidia_generation(device)
    if generation in generations:
        return []
    found = f"sm{generation}" if generation else "an AMD GPU" if device.type == "cuda" else f"the {device.type} device"
    return [f"it needs {cards}, and the model runs on {found}"]
