"""ComfyUI's `optimized_attention_override`: turns any of the host's layouts into NHD views, and back."""

import threading
from collections.abc import Callable
from typing import Any, Protocol

import comfy.ldm.modules.attention
import torch
from torch import Tensor

from ...attention import op
from ...attention.request import INHERITED, Request
from ...attention.run import NO_BLOCK
from ...runtime.errors import BadInputError

OVERRIDE = "optimized_attention_override"
Attention = Callable[..., Tensor]


class Container(Protocol):
    """ComfyUI's `AttentionTensorContainer`, which gives its tensor up once."""

    def take(self) -> Tensor: ...


class Running(threading.local):
    """What this thread's model call is doing, in a form that Dynamo can trace."""

    def __init__(self) -> None:
        self.override: Override | None = None  # For calls that the host passes no options.
        self.traced_block = NO_BLOCK  # Set only while a whole model is traced, when our hooks cannot run.


running = Running()


class Override:
    """Dynamo traces this class, so it reads nothing that changes from call to call."""

    def __init__(self, request: Request, earlier: Attention | None = None) -> None:
        self.request = request
        self.earlier: Attention | None = earlier.earlier if isinstance(earlier, Override) else earlier

    def __call__(self, host_attention: Attention, *args: Any, **kwargs: Any) -> Tensor:
        attention = host_attention if _is_training(args) else self.attention
        return attention(*args, **kwargs) if self.earlier is None else self.earlier(attention, *args, **kwargs)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        """The signature of the host's attention functions."""
        q, k, v = _as_nhd(q, k, v, heads, skip_reshape, kwargs)
        request = self._request_for(attn_precision, kwargs)
        scale = kwargs.get("scale")
        out, _ = op.attention(q, k, v, _with_heads(mask), scale, False, False, *request, running.traced_block)
        return _as_asked(out, skip_output_reshape)

    def _request_for(self, attn_precision: torch.dtype | None, kwargs: dict[str, Any]) -> Request:
        # Exact kernels keep scores and softmax in fp32, which is what `attn_precision` asks for.
        if kwargs.get("low_precision_attention", True) is False or attn_precision == torch.float32:
            return self.request.as_exact()
        return self.request


class SoleOverride(Override):
    """With no other override to pass them on to, it can take over the tensors that newer ComfyUI hands over."""

    def container_function(
        self,
        q: Container,
        k: Container,
        v: Container,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        tensors = q.take(), k.take(), v.take()
        if not op.is_plain_inference(*tensors, mask):
            attention = comfy.ldm.modules.attention.optimized_attention if _is_training(tensors) else self.attention
            kwargs = {**kwargs, "skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
            return attention(*tensors, heads, mask=mask, attn_precision=attn_precision, **kwargs)
        # Objects of our own, with no base: freeing one harms nobody who kept the tensor, and no other holds it.
        owned_q, owned_k, owned_v = (x.data for x in _as_nhd(*tensors, heads, skip_reshape, kwargs))
        del tensors
        request, scale = self._request_for(attn_precision, kwargs), kwargs.get("scale")
        out = op.attention_on_owned(owned_q, owned_k, owned_v, _with_heads(mask), scale, request, running.traced_block)
        return _as_asked(out, skip_output_reshape)


# Another override may fall back on a call without options, which must not lead back to it.
WITHOUT_OTHERS = SoleOverride(INHERITED)


class Overrides:
    """Those of one patch. Each stays the same object from run to run, as torch 2.7 guards it by its identity."""

    def __init__(self) -> None:
        self._this_run: dict[int, Override] = {}
        self._last_run: dict[int, Override] = {}

    @property
    def met_another(self) -> bool:
        return bool(self._this_run)

    def install(self, options: dict[str, Any]) -> None:
        """There is one slot, and a later node may have taken it."""
        override = Override(INHERITED, options.get(OVERRIDE))
        if override.earlier is None:
            options[OVERRIDE] = WITHOUT_OTHERS
        else:
            other = id(override.earlier)
            options[OVERRIDE] = self._this_run.setdefault(other, self._last_run.get(other, override))

    def end_run(self) -> None:
        """Drops those that this run did not meet, since another node's override may hold tensors."""
        self._last_run, self._this_run = self._this_run, {}


def _is_training(arguments: tuple[Any, ...]) -> bool:
    """Our op has no backward pass."""
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)


def _as_nhd(
    q: Tensor, k: Tensor, v: Tensor, heads: int, skip_reshape: bool, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    if skip_reshape:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    else:
        q, k, v = _split_heads(q, k, v, heads, kwargs.get("enable_gqa", False))
    if k.shape[0] != q.shape[0] and k.shape[0] == 1:  # SDPA broadcasts a batch of one.
        k, v = k.expand(q.shape[0], -1, -1, -1), v.expand(q.shape[0], -1, -1, -1)
    return q, k, v


def _with_heads(mask: Tensor | None) -> Tensor | None:
    """The host reads three axes as (batch, queries, keys)."""
    return mask.unsqueeze(1) if mask is not None and mask.ndim == 3 else mask


def _as_asked(out: Tensor, skip_output_reshape: bool) -> Tensor:
    return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)


def _split_heads(q: Tensor, k: Tensor, v: Tensor, heads: int, gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """As the host does. SD3 sends V with its heads already split, and HyperTile counts on q's batch to tile K and V."""
    if q.shape[-1] % heads:
        raise BadInputError(f"q is {q.shape[-1]} wide, which {heads} heads do not divide. Check the model's patches.")
    head_dim = q.shape[-1] // heads

    def split(x: Tensor, count: int) -> Tensor:
        return x.reshape(q.shape[0], -1, count, head_dim)

    kv_heads = k.shape[2:].numel() // head_dim if gqa else heads
    return split(q, heads), split(k, kv_heads), split(v, kv_heads)
