"""`attend`, and the one custom op behind it. Dynamo sees one node, and a call is a look-up and a launch."""

import functools
import logging

import torch
from torch import Tensor

from ..runtime import torch_private
from ..runtime.current import NO_BLOCK, current, with_current
from ..runtime.errors import BadInputError
from .backends import NATIVE
from .backends.base import Candidate
from .call import Call
from .handover import run_candidate
from .request import INHERITED, LAYOUTS, Request, check_choice, check_devices, check_tensors, require
from .run import Run
from .site import Site

log = logging.getLogger("sagepatch")


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    return_lse: bool,
    backend: str,
    precision: str,
    layout: str,
    permute_fix: str,
    block: int,
) -> tuple[Tensor, Tensor]:
    """NHD in, dense NHD out. Without `return_lse` the second result is empty."""
    out, lse = serve(q, k, v, mask, scale, causal, return_lse, (backend, precision, layout, permute_fix), block)
    return out, q.new_empty(0, dtype=torch.float32) if lse is None else lse


def serve(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    return_lse: bool,
    request: tuple[str, str, str, str],
    block: int,
) -> tuple[Tensor, Tensor | None]:
    """`block` overrides the block that the run was last told of."""
    if current.dry_run:
        stateless = Candidate(NATIVE, "math" if return_lse else "default")
        return run_candidate(stateless, Call(q, k, v, mask, scale, causal, return_lse), Request())
    if (run := current.attention) is None:
        with with_current(attention=(run := Run())):
            result = serve(q, k, v, mask, scale, causal, return_lse, request, block)
        for backend, fault, replacement in run.report.redone:
            _warn_once(f"SagePatch: {backend} {fault}, so the call was redone with {replacement}. No action is needed.")
        return result
    if block != NO_BLOCK and block != run.block:
        run.block, run.position = block, 0
    # All that validating the call, choosing its kernel and handing the tensors over depend on.
    key = (
        run.block, run.position, run.request, run.exact_keys, request, scale, causal, return_lse,
        q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype,
        q.device, k.device, v.device, (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16,
        mask is None or (mask.shape, mask.dtype, mask.device),
        q.is_cuda and (torch_private.current_gpu(), run.is_capturing or not torch_private.raw_stream(q.get_device())),
    )  # fmt: skip
    if (site := run.sites.get(key)) is None:
        check_tensors(q, k, v, mask, scale)
    call = Call(q, k, v, mask, scale, causal, return_lse)
    if site is None:
        meant = _meant(Request(*request), call, run)
        if 0 in (*q.shape[:3], call.keys, v.shape[3]):
            require(meant, call.device)
            out, lse = call.empty_result()
            return out.zero_(), None if lse is None else lse.fill_(-torch.inf)
        site = run.sites[key] = Site(call, meant, run)
    run.position += run.counts_calls
    return site.serve(call, run)


def _meant(request: Request, call: Call, run: Run) -> Request:
    if request.layout != INHERITED.layout:
        return request
    is_exact = request.precision == "exact" or run.block in run.exact_blocks or call.keys in run.exact_keys
    return run.request.as_exact() if is_exact else run.request


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


attention_op = torch.library.custom_op("sagepatch::attention", _attention, mutates_args=())
_library = torch.library.Library("sagepatch", "IMPL")
for _device_key in ("CPU", "CUDA"):  # Past `custom_op`'s own wrappers, which every call in a compiled block would pay.
    _library.impl("attention", torch_private.untraced(_attention), _device_key)
_untraced_serve = torch_private.untraced(serve)


@attention_op.register_fake
def _(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    return_lse: bool,
    *_: object,
) -> tuple[Tensor, Tensor]:
    batch, queries, heads = q.shape[:3]
    lse_shape = (batch, heads, queries) if return_lse else (0,)
    return q.new_empty((batch, queries, heads, v.shape[3])), q.new_empty(lse_shape, dtype=torch.float32)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    return_lse: bool,
    request: Request,
    block: int,
) -> tuple[Tensor, Tensor | None]:
    """Plain inference skips the dispatcher, whose 30 µs show on SDXL's short calls."""
    # A subclass, such as a tensor that is still being gathered, needs the dispatcher to unwrap it.
    plain = type(q) is type(k) is type(v) is Tensor and (mask is None or type(mask) is Tensor)
    if torch.compiler.is_compiling() or not plain or torch.is_grad_enabled() or q.is_meta:
        return attention_op(q, k, v, mask, scale, causal, return_lse, *request, block)
    return _untraced_serve(q, k, v, mask, scale, causal, return_lse, request, block)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: str = "NHD",
    mask: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    backend: str = "auto",
    precision: str = "balanced",
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention for inference, by the fastest backend that stays within `precision`.

    `layout` names the axes of q, k, v and the result: NHD is (batch, tokens, heads, dim), HND is
    (batch, heads, tokens, dim). `mask`, `scale` and `causal` mean what they mean to torch's SDPA, and k and
    v may have fewer heads than q. The LSE is (batch, heads, queries), fp32, in natural logarithms.
    """
    check_choice("layout", layout, LAYOUTS)
    if not q.ndim == k.ndim == v.ndim == 4:
        raise BadInputError(f"q, k and v have {q.ndim}, {k.ndim} and {v.ndim} axes. Reshape each to four ({layout}).")
    check_devices(q, k, v, mask)  # One meta tensor would send the call past the op's own checks.
    if layout == "HND":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out, lse = attention(q, k, v, mask, scale, causal, return_lse, Request(backend, precision), NO_BLOCK)
    if layout == "HND":
        out = out.transpose(1, 2)
    return (out, lse) if return_lse and lse is not None else out
