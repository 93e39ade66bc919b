"""Attention overrides that only a measurement wants: the peers, and no attention at all."""

from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.attention
import comfy_kitchen
import torch
from torch import Tensor

from .architectures import FEWEST_SPARSE_TOKENS

Attention = Callable[..., Tensor]


def zeroed_attention(attention: Attention, *args: Any, **kwargs: Any) -> Tensor:
    return torch.zeros_like(attention(*args, **kwargs))


def _host_sage(_: Attention, *args: Any, **kwargs: Any) -> Tensor:
    """What --use-sage-attention calls without SagePatch."""
    return comfy.ldm.modules.attention.attention_sage(*args, **kwargs)


def _sol(attention: Attention, q: Tensor, k: Tensor, v: Tensor, heads: int, *args: Any, **kwargs: Any) -> Tensor:
    """Kitchen's Sol-Attn with the default settings of Model Sparse Attention, which ComfyUI 0.33 does not have yet."""
    heads_first = kwargs.get("skip_reshape", False)
    special = args or kwargs.get("skip_output_reshape") or any(kwargs.get(key) is not None for key in ("mask", "scale"))
    if special or q.shape != k.shape or q.shape[-2] < FEWEST_SPARSE_TOKENS:
        return attention(q, k, v, heads, *args, **kwargs)
    q, k, v = (x.transpose(1, 2) if heads_first else x.unflatten(2, (heads, -1)) for x in (q, k, v))
    return comfy_kitchen.sol_attn(q, k, v, tau=1.3, token_aug=256).flatten(2)


OVERRIDES: dict[str, Attention] = {"zeroed": zeroed_attention, "host_sage": _host_sage, "sol": _sol}
