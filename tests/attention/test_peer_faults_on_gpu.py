"""Each test shows a fault of the real library without us, and then the right answer through us."""

import pytest
import torch

from sagepatch.attention import attend, recording
from support.tensors import DEVICE, error, library_of, qkv

pytestmark = pytest.mark.gpu


@pytest.fixture
def sage():
    library_of("sage_fp16_triton")
    return library_of("sage")


def through_us(backend, *tensors, **options):
    with recording() as report:
        out = attend(*tensors, backend=backend, **options)
    assert error(out, *tensors, **options) < 0.05
    return report.as_text()


def test_sage_drops_a_mask(sage):
    q, k, v = qkv(512, 512, dim=128)
    mask = (torch.arange(512, device=DEVICE) < 256).expand(512, 512)
    assert error(sage.sageattn(q, k, v, tensor_layout="NHD", attn_mask=mask), q, k, v, mask=mask) > 0.5
    assert "takes no mask" in through_us("sage", q, k, v, mask=mask)


def test_sage_drops_a_scale_by_its_usual_name(sage):
    q, k, v = qkv(512, 512, dim=128)
    assert error(sage.sageattn(q, k, v, tensor_layout="NHD", scale=0.02), q, k, v, scale=0.02) > 0.5
    assert "sage: 1 calls" in through_us("sage", q, k, v, scale=0.02)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 2000), (torch.bfloat16, 1e5)])
def test_sage_overflows_fp16(sage, dtype, size):
    q, k, v = qkv(512, 512, dim=128, dtype=dtype)
    q, v = q / 100, (v / 10 + 1) * size
    assert not sage.sageattn_qk_int8_pv_fp16_triton(q, k, v, tensor_layout="NHD").isfinite().all()
    assert "sage_fp16_triton gave NaN" in through_us("sage_fp16_triton", q, k, v)


def test_sage_divides_by_a_zero_channel(sage):
    library_of("sage_fp8_cuda")
    q, k, v = qkv(512, 512, dim=128)
    v[..., 3] = 0
    assert not sage.sageattn(q, k, v, tensor_layout="NHD").isfinite().all()
    assert "sage gave NaN" in through_us("sage", q, k, v)


def test_sage_is_coarse_with_outlier_channels(sage):
    q, k, v = qkv(1024, 1024, dim=128)
    k[..., :3] *= 50
    assert error(sage.sageattn(q, k, v, tensor_layout="NHD"), q, k, v) > 0.05
    assert "sage was more than 5% off" in through_us("sage", q, k, v)


def test_sage_as_the_host_calls_it_is_coarse_with_a_shared_key_component(sage):
    q, k, v = qkv(1024, 1024, dim=128)
    k = k + 20 * torch.randn_like(k[:, :1])
    assert error(sage.sageattn_qk_int8_pv_fp16_triton(q, k, v, tensor_layout="NHD", smooth_k=False), q, k, v) > 0.05
    assert "Redone" not in through_us("sage_fp16_triton", q, k, v)


@pytest.mark.parametrize(
    ("dim", "dtype", "reason"), [(160, torch.float16, "head size"), (64, torch.float32, "float32")]
)
def test_sage_raises_on_what_it_cannot_take(sage, dim, dtype, reason):
    q, k, v = qkv(256, 256, dim=dim, dtype=dtype)
    with pytest.raises((ValueError, AssertionError)):
        sage.sageattn(q, k, v, tensor_layout="NHD")
    assert f"takes no {reason}" in through_us("sage", q, k, v)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_sage_is_left_out_of_a_cuda_graph(sage):
    """test_on_gpu.py shows that we refuse it there."""
    q, k, v = qkv(1024, 1024, dim=128)
    sage.sageattn(q, k, v, tensor_layout="NHD")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = sage.sageattn(q, k, v, tensor_layout="NHD")
    v.normal_()
    graph.replay()
    assert error(out, q, k, v) > 0.5


@pytest.mark.parametrize("backend", ["sage", "sage_fp16_cuda"])
def test_every_remainder_of_a_key_tile_after_a_call_full_of_nan(sage, backend):
    q, k, v = qkv(100, 384, dim=128)
    for keys in (9, 12, *range(256, 384)):
        with recording(checks=False):
            attend(q, k * torch.nan, v * torch.nan, backend=backend)
        through_us(backend, q, k[:, :keys], v[:, :keys])


def test_flash3_anchors_the_causal_triangle_elsewhere():
    q, k, v = qkv(100, 300, dim=128)
    assert error(library_of("flash3").flash_attn_func(q, k, v, causal=True), q, k, v, causal=True) > 0.5
    assert "as many keys as queries" in through_us("flash3", q, k, v, causal=True)


def test_kitchen_raises_on_unaligned_values():
    kitchen = library_of("kitchen")
    q, k, v = qkv(512, 512, dim=128)
    v = v.new_empty(v.numel() + 1)[1:].view(v.shape).copy_(v)
    with pytest.raises((ValueError, RuntimeError), match="align"):
        kitchen.int8_attention(*(x.transpose(1, 2) for x in (q, k, v)))
    assert "kitchen: 1 calls" in through_us("kitchen", q, k, v)
