"""Draws a call within a backend's declared limits, and holds the result to its grade."""

import math
import random

import torch

from sagepatch.attention.backends import BACKENDS
from sagepatch.attention.kernels.reference import reference_attention, worst_head_error

from .tensors import DEVICE, INT8_PV, bound, served_by


def scattered(values, draw):
    """The same values as a view: permuted, at an offset, with gaps between heads or between channels."""
    order = draw.choice([(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3), (0, 2, 3, 1)])
    shape = [values.shape[axis] for axis in order]
    shape[2] += draw.choice([0, 3])
    offset = draw.choice([0, 0, 1, 64])
    storage = torch.full((offset + math.prod(shape),), torch.nan, dtype=values.dtype, device=DEVICE)
    view = storage[offset:].view(shape)[:, :, : values.shape[order[2]]].permute([order.index(a) for a in range(4)])
    return view.copy_(values)


def random_mask(draw, scores, dtype, of_keys):
    shape = [draw.choice([1, size]) for size in scores[:3]] + [scores[3]]
    if of_keys:
        shape[1:3] = 1, 1
    hidden = torch.rand(shape) < 0.3
    hidden[..., 0] = False
    if shape[2] > 1:
        hidden[:, :, -1] = True
    if draw.random() < 0.5:
        return ~hidden.to(DEVICE)
    return (torch.randn(shape) / 2).masked_fill(hidden, -torch.inf).to(DEVICE, dtype)


def check_random_call(backend, seed, mma=False):
    """With `mma`, a call that the `mma.sync` kernel takes."""
    mma = mma or backend == INT8_PV
    draw, limits = random.Random(seed), BACKENDS[INT8_PV if mma else backend].limits_on(DEVICE)
    torch.manual_seed(seed)
    dtype = draw.choice([dtype for dtype in limits.dtypes if dtype != torch.float64])
    dim = draw.choice([dim for dim in (24, 40, 60, 64, 96, 128, 160, 256) if dim in limits.head_dims])
    batch, kv_heads, group = draw.randint(1, 2), draw.randint(1, 2), draw.choice([1, 1, 3]) if limits.gqa else 1
    keys = max(limits.fewest_keys, draw.choice([1, 2, 63, 77, 128, 200, 257, 333]))
    keys = math.ceil(keys / limits.keys_multiple_of) * limits.keys_multiple_of
    causal = limits.causal != "never" and draw.random() < 0.3
    queries = keys if causal and limits.causal == "square" else draw.choice([17, 64, 111, 130, 270])
    scores = (batch, kv_heads * group, queries, keys)
    options = {
        "mask": random_mask(draw, scores, dtype, mma) if limits.masks and draw.random() < 0.5 else None,
        "scale": draw.choice([None, 0.6 * dim**-0.5]),
        "causal": causal,
    }
    q = torch.randn(batch, queries, kv_heads * group, dim)
    k, v = torch.randn(2, batch, keys, kv_heads, dim) + torch.randn(2, 1, 1, kv_heads, dim) / 4
    q, k, v = (scattered(x.to(dtype), draw) for x in (q, k, v))
    before = [x.clone() for x in (q, k, v)]
    exact, exact_lse = reference_attention(q, k, v, **options)

    hnd, wants_lse = draw.random() < 0.5, limits.lse and draw.random() < 0.5
    tensors = [x.transpose(1, 2) if hnd else x for x in (q, k, v)]
    out = served_by(backend, *tensors, layout="HND" if hnd else "NHD", return_lse=wants_lse, **options)
    if wants_lse:
        out, lse = out
        torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=0.06)
    assert out.dtype == dtype
    assert worst_head_error(out.transpose(1, 2) if hnd else out, exact) <= bound(backend, dtype)
    assert all(map(torch.equal, before, (q, k, v)))
