"""Our int8 product serves only where it gives Comfy Kitchen's very bits, and is faster."""

import pytest
import torch

from sagepatch.nodes.host.products import int8, int8_kernel
from support.tensors import DEVICE


def layer(columns, depth, dtype=torch.float16):
    weight = torch.randint(-127, 128, (columns, depth), dtype=torch.int8, device=DEVICE)
    return weight, torch.rand(columns, 1, device=DEVICE) / 1000, torch.randn(columns, device=DEVICE).to(dtype)


@pytest.mark.parametrize(("rows", "columns", "has_bias"), [(1, 16, True), (1100, 144, True), (130, 261, False)])
def test_the_kernel_at_ragged_sizes(rows, columns, has_bias):
    (x, x_scale, _), (weight, scale, bias) = layer(rows, 256), layer(columns, 256)
    x_scale *= 1000
    expected = x.double() @ weight.double().T * x_scale * scale.T + bias * has_bias
    out = int8_kernel.multiplied(x, x_scale, weight, scale, bias if has_bias else None, torch.float32)
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "ms", "serves"),
    [(torch.clone, 1.0, True), (torch.clone, 2.0, False), (lambda out: out * 1.001, 1.0, False), (None, 1.0, False)],
    ids=["equal and faster", "no faster", "other bits", "an error"],
)
def test_the_choice(monkeypatch, change, ms, serves):
    calls = []
    monkeypatch.setattr(int8, "_fastest", {})
    monkeypatch.setattr(int8, "_may_try_our_kernel", lambda *_: True)
    monkeypatch.setattr(int8, "time_interleaved", lambda *_, **__: {"ours": ms, "Kitchen": 2.0})
    monkeypatch.setattr(int8, "by_our_kernel", lambda *given: calls.append(1) or change(int8.by_kitchen(*given)))
    given = torch.randn(int8.FEWEST_ROWS, 256, device=DEVICE), *layer(16, 256, torch.float32), 256, None
    outputs = [int8.int8_linear(*given) for _ in range(2)]
    assert all(torch.equal(out, int8.by_kitchen(*given)) for out in outputs) and len(calls) == 1 + 2 * serves


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [None, "gelu_tanh", "swiglu"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_it_gives_kitchens_bits(dtype, activation):
    x = torch.randn(2, 777, 1536 * (2 if activation == "swiglu" else 1), device=DEVICE, dtype=dtype)
    weight, scale, bias = layer(2064, 1536, dtype)
    if not int8._may_try_our_kernel(x, weight, scale):
        pytest.skip("Comfy Kitchen has no CUDA kernels here")
    for given in ((x, weight, scale, each, 256, activation) for each in (bias, None)):
        assert torch.equal(int8.by_our_kernel(*given), int8.by_kitchen(*given))
