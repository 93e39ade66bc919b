"""Attention overrides that only a measurement wants: the peers, and no attention at all."""

from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.attention
import comfy_kitchen
import torch
from torch import Tensor

from ...attention.sparsity.budgets import FEWEST_TOKENS
from .architectures import FEWEST_SPARSE_TOKENS

Attention = Callable[..., Tensor]


def zeroed_attention(attention: Attention, *args: Any, **kwargs: Any) -> Tensor:
    return torch.zeros_like(attention(*args, **kwargs))


def _host_sage(_: Attention, *args: Any, **kwargs: Any) -> Tensor:
    """What --use-sage-attention calls without SagePatch."""
    return comfy.ldm.modules.attention.attention_sage(*args, **kwargs)


def _kitchens_sparse(fewest_tokens: int, **options: float) -> Attention:
    def sparse(attention: Attention, q: Tensor, k: Tensor, v: Tensor, heads: int, *args: Any, **kwargs: Any) -> Tensor:
        heads_first = kwargs.get("skip_reshape", False)
        has_options = any(kwargs.get(key) is not None for key in ("mask", "scale"))
        if (
            args
            or has_options
            or kwargs.get("skip_output_reshape")
            or q.shape != k.shape
            or q.shape[-2] < fewest_tokens
        ):
            return attention(q, k, v, heads, *args, **kwargs)
        q, k, v = (x.transpose(1, 2) if heads_first else x.unflatten(2, (heads, -1)) for x in (q, k, v))
        return comfy_kitchen.sol_attn(q, k, v, **options).flatten(2)

    return sparse


OVERRIDES: dict[str, Attention] = {
    "zeroed": zeroed_attention,
    "host_sage": _host_sage,
    # The default settings of Model Sparse Attention, which ComfyUI 0.33 does not have yet.
    "sol": _kitchens_sparse(FEWEST_SPARSE_TOKENS, tau=1.3, token_aug=256),
    "spark": _kitchens_sparse(FEWEST_TOKENS, topk_ratio=0.2, key_order_from=0),  # On the calls that ours takes.
}
