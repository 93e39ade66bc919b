"""`attend`, and the one custom op behind it. Dynamo sees one node; every decision is made inside."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.errors import BadInputError
from .call import Call
from .dispatch import serve
from .request import LAYOUTS, Request, check_choice, check_devices, check_tensors


def _checked_call(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, causal: bool = False, lse: bool = False
) -> Call:
    check_tensors(q, k, v, mask, scale)
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]
    return Call(q, k, v, mask, max(q.shape[3], 1) ** -0.5 if scale is None else scale, causal, lse)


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
    call = _checked_call(q, k, v, mask, scale, causal, return_lse)
    out, lse = serve(call, Request(backend, precision, layout, permute_fix), block)
    return out, q.new_empty(0, dtype=torch.float32) if lse is None else lse


attention_op = torch.library.custom_op("sagepatch::attention", _attention, mutates_args=())
_untraced_attention = torch._disable_dynamo(_attention)
for _device_key in ("CPU", "CUDA"):  # Past `custom_op`'s own wrappers, which every call in a compiled block would pay.
    attention_op._lib.impl("attention", _untraced_attention, _device_key)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    """The op's arguments. Plain inference skips the dispatcher, whose 30 µs show on SDXL's short calls."""
    return (_untraced_attention if is_plain_inference(q, k, v, mask) else attention_op)(q, k, v, mask, *rest)


def is_plain_inference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or q.is_meta:
        return False
    # A subclass, such as a tensor that is still being gathered, needs the dispatcher to unwrap it.
    return type(q) is type(k) is type(v) is Tensor and (mask is None or type(mask) is Tensor)


@torch._disable_dynamo
def attention_on_owned(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, request: Request, block: int
) -> Tensor:
    """In plain inference, for tensors that are no views and that the caller never reads again."""
    call = _checked_call(q, k, v, mask, scale)
    call.owns_inputs = True
    return serve(call, request, block)[0]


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
    out, lse = attention(q, k, v, mask, scale, causal, return_lse, backend, precision, "auto", "auto", -1)
    if layout == "HND":
        out = out.transpose(1, 2)
    return (out, lse) if return_lse else out
