"""Inputs, and the exact answer to compare with."""

import pytest
import torch

from sagepatch.attention import attend, recording
from sagepatch.attention.backends import BACKENDS
from sagepatch.attention.kernels.reference import reference_attention, worst_head_error

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
OWN = ["triton_int8", "triton_fp8"]  # Those that Triton's interpreter can run.
INT8_PV = "triton_int8_pv"


def qkv(queries=70, keys=150, heads=2, dim=64, dtype=torch.bfloat16, batch=1, kv_heads=None):
    shapes = [(queries, heads), (keys, kv_heads or heads), (keys, kv_heads or heads)]
    return [torch.randn(batch, tokens, count, dim).to(DEVICE, dtype) for tokens, count in shapes]


def with_a_sink():
    """Key 0 outweighs each other key 800,000 times, and has no value. So the others make the whole result."""
    q, k, v = qkv(keys=2048, dim=64)
    q, k, v = q / 10, k / 10, v + 4
    q[..., 0], k[:, 0, :, 0], v[:, :128] = 8, 13.6, 0
    return q, k, v


def error(out, q, k, v, **options):
    return worst_head_error(out, reference_attention(q, k, v, **options)[0])


def bound(backend, dtype=torch.bfloat16):
    return BACKENDS[backend].grade(DEVICE).bound(dtype)


def served_by(backend, *tensors, **options):
    """That backend's own result: unchecked, so that nothing can be redone behind the test's back."""
    with recording(checks=False) as report:
        result = attend(*tensors, backend=backend, precision="fast", **options)
    assert report.calls_by_backend() == {backend: 1}, report.as_text()
    return result


def present_backends():
    return [name for name, backend in BACKENDS.items() if backend.automatic and not backend.problems(DEVICE)]


def library_of(backend):
    """Skips the test where that third-party library cannot run."""
    if problems := BACKENDS[backend].problems(DEVICE):
        pytest.skip(problems[0])
    return BACKENDS[backend].library()


def like_a_picture(tokens, heads=1, dim=64, dtype=torch.bfloat16, batch=1, kv_heads=None):
    """Each token has a random place in a plane, attends to its neighbours there, and has a value much like theirs."""
    kv_heads = kv_heads or heads
    places = torch.rand(batch, tokens, kv_heads, 2)

    def field():
        waves = torch.einsum("bthc,hcd->bthd", places, 4 * torch.randn(kv_heads, 2, dim))
        return torch.cos(waves + 9 * torch.randn(kv_heads, dim))

    shared = field() * 30**0.5 / dim**0.25
    parts = (shared.repeat_interleave(heads // kv_heads, 2), 0.2), (shared, 0.2), (field(), 0.5)
    return [(x + noise * torch.randn_like(x)).to(DEVICE, dtype) for x, noise in parts]
