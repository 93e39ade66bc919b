"""What the caller asks for, and the checks on a caller's input."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.errors import BackendUnavailableError, BadInputError
from .backends import BACKENDS, NATIVE
from .precision import Precision

LAYOUTS = ("NHD", "HND")
PERMUTE_FIXES = ("auto", "always")


class Request(NamedTuple):
    backend: str = "auto"
    precision: str = "balanced"
    layout: str = "auto"  # The layout in which a kernel is handed its tensors.
    permute_fix: str = "auto"

    def as_exact(self) -> "Request":
        return self._replace(backend="native" if self.backend == "native" else "auto", precision="exact")


# Stands for the request of the current model call. A graph that holds this needs no recompile when a node is edited.
INHERITED = Request("inherited", "inherited", "inherited", "inherited")


def require(request: Request, device: torch.device) -> None:
    """Raises unless this machine can honour the request on that device."""
    precision = Precision.named(request.precision)
    check_choice("backend", request.backend, ("auto", *BACKENDS))
    check_choice("layout", request.layout, ("auto", *LAYOUTS))
    check_choice("permute_fix", request.permute_fix, PERMUTE_FIXES)
    if request.backend == "auto":
        return
    backend = BACKENDS[request.backend]
    if problems := backend.problems(device):
        raise BackendUnavailableError(cannot_run(backend.name, problems))
    if (grade := backend.grade(device)) > precision:
        raise BadInputError(
            f"Backend `{backend.name}` is not exact enough for precision `{precision.name}`. "
            f"Set precision to `{grade.name}`, or backend to `auto`."
        )


def cannot_run(backend: str, problems: list[str]) -> str:
    reasons = "; ".join(problems)
    return f"Backend `{backend}` cannot run here: {reasons}. Set backend to `auto` to use the fastest one that can."


def check_choice(what: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise BadInputError(f"Unknown {what} {value!r}. Use one of: {', '.join(choices)}.")


def check_devices(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    if not q.device == k.device == v.device:
        raise BadInputError(f"q, k and v are on different devices ({q.device}, {k.device}, {v.device}). Move them.")
    if mask is not None and mask.device != q.device:
        raise BadInputError(f"The mask is on {mask.device} and q on {q.device}. Move the mask.")


def check_tensors(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> None:
    """For NHD tensors and a mask of any rank."""
    if not q.dtype == k.dtype == v.dtype:
        raise BadInputError(f"q, k and v differ in dtype ({q.dtype}, {k.dtype}, {v.dtype}). Cast them to one.")
    if q.dtype not in NATIVE.limits.dtypes:
        raise BadInputError(f"Attention takes no {q.dtype}. Cast q, k and v to float16, bfloat16 or float32.")
    check_devices(q, k, v, mask)
    batch, queries, heads, head_dim = q.shape
    if k.shape[:3] != v.shape[:3] or k.shape[0] != batch or k.shape[3] != head_dim:
        raise BadInputError(
            f"As (batch, tokens, heads, dim), q is {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}. "
            "All need one batch size, q and k one dim, k and v the same tokens and heads. Check `layout` too."
        )
    if k.shape[2] == 0 or heads % k.shape[2] != 0:
        raise BadInputError(
            f"q has {heads} heads, which is no multiple of the {k.shape[2]} of k and v. "
            "Check `layout`, or repeat the heads of k and v."
        )
    if scale is not None and not math.isfinite(scale):
        raise BadInputError(f"scale is {scale}. Pass a finite number, or None for 1 / sqrt(dim).")
    if mask is None:
        return
    if mask.dtype != torch.bool and not mask.dtype.is_floating_point:
        raise BadInputError(f"The mask is {mask.dtype}. Make it bool (True: attend) or floating point (added).")
    scores = (batch, heads, queries, k.shape[1])
    if mask.ndim > 4 or any(a != 1 and a != b for a, b in zip(reversed(mask.shape), reversed(scores), strict=False)):
        raise BadInputError(
            f"A mask of shape {tuple(mask.shape)} does not broadcast to (batch, heads, queries, keys) = {scores}. "
            "Reshape it."
        )
