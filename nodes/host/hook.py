"""ComfyUI's `optimized_attention_override`: turns any of the host's layouts into NHD views, and back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...attention import op
from ...attention.request import INHERITED, Request
from ...runtime.current import current
from ...runtime.errors import BadInputError

OVERRIDE = "optimized_attention_override"
Attention = Callable[..., Tensor]


class Override:
    """Dynamo traces this class, so it reads nothing that changes from call to call."""

    def __init__(self, earlier: Attention | None = None, request: Request = INHERITED) -> None:
        """`earlier` is another node's override, which is given our attention to call."""
        self.earlier, self.request, self.exact_request = earlier, request, request.as_exact()

    def __call__(self, host_attention: Attention, *args: Any, **kwargs: Any) -> Tensor:
        attention = host_attention if torch.is_grad_enabled() and _needs_gradients(args) else self.attention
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
        if skip_reshape:
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        else:
            q, k, v = _split_heads(q, k, v, heads, kwargs.get("enable_gqa", False))
        if k.shape[0] != q.shape[0] and k.shape[0] == 1:  # SDPA broadcasts a batch of one.
            k, v = k.expand(q.shape[0], -1, -1, -1), v.expand(q.shape[0], -1, -1, -1)
        if mask is not None and mask.ndim == 3:  # The host reads three axes as (batch, queries, keys).
            mask = mask.unsqueeze(1)
        # Exact kernels keep scores and softmax in fp32, which is what `attn_precision` asks for.
        exact = kwargs.get("low_precision_attention", True) is False or attn_precision == torch.float32
        request = self.exact_request if exact else self.request
        out, _ = op.attention(q, k, v, mask, kwargs.get("scale"), False, False, request, current.traced_block)
        return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)


# Another override may fall back on a call without options, which must not lead back to it.
WITHOUT_OTHERS = Override()


def _needs_gradients(arguments: tuple[Any, ...]) -> bool:
    """Our op has no backward pass."""
    return any(isinstance(x, Tensor) and x.requires_grad for x in arguments)


def _split_heads(q: Tensor, k: Tensor, v: Tensor, heads: int, gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """As the host does. SD3 sends V with its heads already split, and HyperTile counts on q's batch to tile K and V."""
    if q.shape[-1] % heads:
        raise BadInputError(f"q is {q.shape[-1]} wide, which {heads} heads do not divide. Check the model's patches.")
    batch, head_dim = q.shape[0], q.shape[-1] // heads
    kv_shape = (batch, -1, k.shape[2:].numel() // head_dim if gqa else heads, head_dim)
    return q.reshape(batch, -1, heads, head_dim), k.reshape(kv_shape), v.reshape(kv_shape)
