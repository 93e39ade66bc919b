"""K and V as a ring hands them over: views into a buffer that holds every rank's, on whatever device there is."""

import pytest
import torch

from sagepatch.attention.admission import LSE_TOLERANCE
from sagepatch.attention.backends import BACKENDS
from sagepatch.attention.kernels.reference import reference_attention, worst_head_error
from support.tensors import DEVICE, bound, present_backends, qkv, served_by

BATCH, QUERIES, KEYS, HEADS, DIM = (2, 1000, 1000, 4, 128) if DEVICE.type == "cuda" else (2, 70, 100, 1, 64)


@pytest.mark.parametrize(
    ("padding", "shift"), [(0, 0), (3, 0), (3, 1)], ids=["offset", "non-contiguous", "non-contiguous, misaligned"]
)
@pytest.mark.parametrize("backend", present_backends())
def test_a_later_ranks_k_and_v(backend, padding, shift):
    limits = BACKENDS[backend].limits_on(DEVICE)
    keys = KEYS + -KEYS % limits.keys_multiple_of
    q, dense_k, dense_v = qkv(QUERIES, keys, HEADS, DIM, batch=BATCH)
    shape = (2, 2, BATCH, keys + padding, HEADS, DIM)  # Ranks, then K and V.
    # Whatever is read outside the views spoils the result.
    buffer = q.new_full((shift + torch.Size(shape).numel(),), torch.nan)
    k, v = buffer[shift:].view(shape)[1, :, :, :keys]
    k.copy_(dense_k + 0.7 * dense_k[:, :1])
    v.copy_(dense_v)
    before = buffer.clone()
    assert k.storage_offset() and k.is_contiguous() == (not padding)

    result = served_by(backend, q, k, v, return_lse=limits.lse)
    exact, exact_lse = reference_attention(q, k, v)
    assert worst_head_error(result[0] if limits.lse else result, exact) < bound(backend)
    assert not limits.lse or (result[1] - exact_lse).abs().max() < LSE_TOLERANCE
    assert torch.equal(buffer.view(torch.int16), before.view(torch.int16))
