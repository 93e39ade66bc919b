"""What the compiler is shown in the place of a kernel computes the same as that kernel."""

import comfy_kitchen
import pytest
import torch
from torch._functorch._aot_autograd.autograd_cache import check_node_safe

from sagepatch.compile_patches import config
from sagepatch.nodes.host.products import formulas, fp8_widening
from support.tensors import DEVICE

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def every_value(dtype):
    return torch.arange(41 * 256, device=DEVICE).to(torch.uint8).view(dtype).view(41, 256)


def assert_same_bits(ours, theirs):
    torch.testing.assert_close(ours.float(), theirs.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("wide", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("narrow", FP8_DTYPES)
def test_every_fp8_value_is_widened_as_torch_does(narrow, wide):
    every = every_value(narrow)
    assert_same_bits(formulas.widened.__wrapped__(every.view(torch.uint8), narrow, None, wide), every.to(wide))


@pytest.mark.parametrize("narrow", FP8_DTYPES)
def test_every_fp8_value_is_widened_outside_a_graph_as_torch_does(narrow):
    every = every_value(narrow)
    assert_same_bits(fp8_widening.widened(every, torch.bfloat16), every.to(torch.bfloat16))


def test_a_scaled_weight_is_widened_as_kitchen_does():
    given = every_value(torch.uint8), torch.float8_e4m3fn, torch.tensor(0.013, device=DEVICE), torch.float32
    assert_same_bits(formulas.widened.__wrapped__(*given), formulas.widened(*given))


@pytest.mark.parametrize("scale", [1.0, 0.013])
def test_an_input_is_quantised_as_kitchen_does(scale):
    x, given = torch.randn(64, 256, device=DEVICE) * 300 * scale, torch.tensor(scale, device=DEVICE)
    expected = comfy_kitchen.quantize_per_tensor_fp8(x, given)
    assert_same_bits(formulas.quantised.__wrapped__(x, given, torch.float8_e4m3fn, scale == 1), expected)


def test_the_compiler_sees_the_formula_and_may_cache_its_graph():
    def backend(graph, inputs):
        with config.applied(config.SAFE):
            for node in graph.graph.nodes if torch.__version__ >= "2.8" else ():
                check_node_safe(node)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    x, scale = torch.randn(4, 16, device=DEVICE), torch.tensor(0.5, device=DEVICE)
    compiled = torch.compile(lambda: formulas.quantised(x, scale, FP8_DTYPES[0], False), backend=backend)
    expected = comfy_kitchen.quantize_per_tensor_fp8(x, scale)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(comfy_kitchen, "quantize_per_tensor_fp8")
        assert_same_bits(compiled(), expected)
