"""Tells a user whose GPU could run our kernels, but whose Triton cannot, how to get one that does."""

import sys
from pathlib import Path

import torch

from ...attention.backends import BACKENDS
from ...attention.crashes import earlier_crash
from ...attention.request import Request
from ...attention.selection import try_out
from ...runtime.errors import BackendUnavailableError
from .editor import notices

PACK = Path(__file__).resolve().parents[2]
INSTALLER = PACK / "install.bat"  # The Registry's archive has none.
OWN_KERNEL = "triton_int8"


def advise_on_triton(request: Request, device: torch.device, dtype: torch.dtype) -> None:
    wants_triton = request.precision != "exact" and request.backend.startswith(("auto", "triton", "sage"))
    backend = BACKENDS[OWN_KERNEL]
    if not wants_triton or backend.device_problems(device):
        return
    try:
        try_out(Request(OWN_KERNEL), device, dtype)
    except BackendUnavailableError:
        if not backend.problems(device) and earlier_crash(backend, device):  # The report names the cure for that.
            return
        command = f'run "{sys.executable}" "{PACK / "__init__.py"}" install'
        cure = "close ComfyUI and " + (f"double-click {INSTALLER}" if sys.platform == "win32" else command)
        if not INSTALLER.exists():
            cure = "open the SagePatch tab in the sidebar, which has the commands"
        notices.say_once(
            "Triton is missing or cannot compile, so `auto` is left with slower backends such as `kitchen` and "
            f"`native`. For the faster ones, {cure}"
        )
