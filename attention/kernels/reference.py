"""Attention in plain PyTorch, and the error measure that tests and checks share."""

import torch
from torch import Tensor

SCORES_PER_CHUNK = 2**25


def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    """Returns the NHD output and the (batch, heads, queries) log-sum-exp, computed in `dtype`."""
    batch, queries, heads, dim = q.shape
    keys = k.shape[1]
    scale = dim**-0.5 if scale is None else scale
    out = q.new_empty((batch, queries, heads, v.shape[3]), dtype=dtype)
    lse = q.new_empty((batch, heads, queries), dtype=dtype)
    if mask is not None:
        mask = mask.expand(batch, heads, queries, keys)
    positions = torch.arange(max(queries, keys), device=q.device)
    chunk = max(1, SCORES_PER_CHUNK // (batch * keys))
    for head in range(heads):
        head_k, head_v = (x[:, :, head // (heads // k.shape[2])].to(dtype) for x in (k, v))
        for start in range(0, queries, chunk):
            rows = slice(start, min(start + chunk, queries))
            scores = q[:, rows, head].to(dtype) @ head_k.mT * scale
            if mask is not None and mask.dtype == torch.bool:
                scores.masked_fill_(~mask[:, head, rows], -torch.inf)
            elif mask is not None:
                scores += mask[:, head, rows]
            if causal:
                scores.masked_fill_(positions[:keys] > positions[rows, None], -torch.inf)
            lse[:, head, rows] = scores.logsumexp(-1)
            sees_nothing = lse[:, head, rows, None].isneginf()
            out[:, rows, head] = scores.softmax(-1).masked_fill_(sees_nothing, 0) @ head_v
    return out, lse


def worst_head_error(out: Tensor, exact: Tensor) -> float:
    return worst_head_error_on_device(out, exact).item()


def worst_head_error_on_device(out: Tensor, exact: Tensor) -> Tensor:
    """‖out − exact‖ / ‖exact‖ in the worst head of two NHD tensors; infinite if either is not finite."""
    # float64, because the squares of large bf16 values overflow float32.
    wide = torch.float32 if out.device.type in ("mps", "xpu") else torch.float64
    exact = exact.to(wide)
    difference, size = torch.linalg.vector_norm(torch.stack((out - exact, exact)), dim=(2, 4))
    return (difference / size.clamp_min(torch.finfo(wide).tiny)).max().nan_to_num(torch.inf, torch.inf)
