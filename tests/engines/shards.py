"""Attention that goes wrong unless the partial results of a ring are merged by a correct LSE."""

import torch

from sagepatch.attention.kernels.reference import reference_attention


def unequal_shards(ranks, tokens, heads, dim, device="cpu", kv_heads=None, dtype=torch.bfloat16):
    """Q, K and V of the whole sequence, the same on every rank. K has another mean in each rank's shard."""
    generator = torch.Generator().manual_seed(0)
    counts = (heads, kv_heads or heads, kv_heads or heads)
    q, k, v = (torch.randn(1, tokens, count, dim, generator=generator) for count in counts)
    for shard in k.tensor_split(ranks, dim=1):
        shard += 0.7 * torch.randn(1, 1, *k.shape[2:], generator=generator)
    return [x.to(device, dtype) for x in (q, k, v)]


def exact_shard(rank, ranks, q, k, v, mask=None):
    """What one process computes for that rank's queries."""
    return reference_attention(q, k, v, mask)[0].tensor_split(ranks, dim=1)[rank]
