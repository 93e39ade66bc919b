"""Our attention with the signature of ComfyUI's: turns any of the host's layouts into NHD views, and back."""

from typing import Any

import torch
from torch import Tensor

from ...attention import op
from ...attention.request import INHERITED
from ...runtime.current import current
from ...runtime.errors import BadInputError

EXACT = INHERITED.as_exact()


def attention(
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
    """Dynamo traces it, so it reads nothing that changes from call to call."""
    if torch.is_autocast_enabled(device := q.device.type):  # As SDPA does. Our checks must keep their own dtypes.
        dtype = torch.get_autocast_dtype(device)
        q, k, v = (x if x.dtype == torch.float64 else x.to(dtype) for x in (q, k, v))
        mask = mask.to(q.dtype) if mask is not None and mask.is_floating_point() else mask
        with torch.autocast(device, enabled=False):
            return attention(q, k, v, heads, mask, attn_precision, skip_reshape, skip_output_reshape, **kwargs)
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
    request = EXACT if exact else INHERITED
    out, _ = op.attention(q, k, v, mask, kwargs.get("scale"), False, False, request, current.traced_block)
    return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)


def _split_heads(q: Tensor, k: Tensor, v: Tensor, heads: int, gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """As the host does. SD3 sends V with its heads already split, and HyperTile counts on q's batch to tile K and V."""
    if q.shape[-1] % heads:
        raise BadInputError(f"q is {q.shape[-1]} wide, which {heads} heads do not divide. Check the model's patches.")
    batch, head_dim = q.shape[0], q.shape[-1] // heads
    kv_shape = (batch, -1, k.shape[2:].numel() // head_dim if gqa else heads, head_dim)
    return q.reshape(batch, -1, heads, head_dim), k.reshape(kv_shape), v.reshape(kv_shape)
