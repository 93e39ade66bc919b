"""Our attention against the host's own attention function, argument by argument."""

import contextlib
import itertools

import pytest
import torch
from comfy.ldm.modules import attention as host
from comfy_extras.nodes_hypertile import HyperTile

from sagepatch.attention.request import Request
from sagepatch.attention.run import Run
from sagepatch.nodes.host.default_attention import DefaultAttention
from support.host import compiled, patched, ran_compiled, with_override
from support.planted import Planted
from support.tensors import DEVICE


def normal(*shape):
    return torch.randn(shape, device=DEVICE)


@contextlib.contextmanager
def in_a_model_call(backend, **request):
    run = Run()
    run.request = Request(backend, **request)
    with torch.no_grad(), DefaultAttention().replaced({}), run.model_call():
        yield run.report


PACKED, SPLIT = [(2, 30, 128), (2, 50, 128), (2, 50, 128)], [(2, 4, 30, 32), (2, 4, 50, 32), (2, 4, 50, 32)]
CALLS = {
    "packed": (PACKED, {}),
    "skip_reshape": (SPLIT, {"skip_reshape": True}),
    "skip_output_reshape": (PACKED, {"skip_output_reshape": True}),
    "both": (SPLIT, {"skip_reshape": True, "skip_output_reshape": True}),
    "SD3's split V": ([*PACKED[:2], (2, 50, 4, 32)], {}),
    "scale": (PACKED, {"scale": 0.5}),
    "packed GQA": ([PACKED[0], (2, 50, 64), (2, 50, 64)], {"enable_gqa": True}),
    "split GQA": ([SPLIT[0], (2, 1, 50, 32), (2, 1, 50, 32)], {"enable_gqa": True, "skip_reshape": True}),
    "one K and V for the batch": ([SPLIT[0], (1, 4, 50, 32), (1, 4, 50, 32)], {"skip_reshape": True}),
    "mask Q,K": (PACKED, {"mask": (30, 50)}),
    "mask B,1,K": (PACKED, {"mask": (2, 1, 50)}),
    "mask B,Q,K": (PACKED, {"mask": (2, 30, 50)}),
    "mask B,1,Q,K": (PACKED, {"mask": (2, 1, 30, 50)}),
    "an unknown keyword": (PACKED, {"some_future_keyword": 1}),
}


@pytest.mark.parametrize("case", CALLS)
def test_every_argument_is_honoured(plant, case):
    planted, (shapes, keywords) = plant(Planted()), CALLS[case]
    tensors = [normal(*shape) for shape in shapes]
    if "mask" in keywords:
        keywords = {"mask": normal(*keywords["mask"]) * 3}
    expected = host.attention_pytorch(*tensors, 4, **keywords)
    with in_a_model_call("planted"):
        torch.testing.assert_close(host.optimized_attention(*tensors, heads=4, **keywords), expected)
    assert len(planted.handed) == 1


@pytest.mark.parametrize("cfg", [1.0, 7.0])
def test_hypertile_which_tiles_only_the_queries(small, cfg):
    unet, options = small("sd15"), {"latent": (4, 16, 16), "cfg": cfg, "steps": 1}
    tiled = HyperTile.execute(unet.model, 64, 1, 0, False)[0]
    expected = unet.sample(tiled, **options)
    assert unet.sample(patched(tiled, "native"), **options).error_against(expected) < 1e-4
    assert unet.sample(**options).error_against(expected) > 0.01


def test_a_positional_boolean_mask():
    tensors, mask = [normal(*shape) for shape in PACKED], normal(2, 1, 50) > 0
    with in_a_model_call("native") as report:
        out = host.optimized_attention(*tensors, 4, mask)
    torch.testing.assert_close(out, host.attention_pytorch(*tensors, 4, mask))
    assert report.calls


@pytest.mark.parametrize("masked", [False, True])
def test_mixed_dtypes_under_autocast(plant, masked):
    plant(Planted())
    (q, k, v), mask = (normal(*shape) for shape in PACKED), normal(30, 50) if masked else None
    with torch.autocast(DEVICE.type, torch.bfloat16), in_a_model_call("planted") as report:
        expected = host.attention_pytorch(q, k, v.bfloat16(), 4, mask)
        torch.testing.assert_close(host.optimized_attention(q, k, v.bfloat16(), 4, mask), expected, atol=0.02, rtol=0)
    assert report.calls_by_backend() == {"planted": 1}


@pytest.mark.parametrize("keyword", [{"low_precision_attention": False}, {"attn_precision": torch.float32}])
def test_a_model_that_asks_for_precision_gets_it(keyword):
    with in_a_model_call("triton_int8") as report:
        host.optimized_attention(*(normal(*shape) for shape in PACKED), 4, **keyword)
    assert report.calls_by_backend() == {"native": 1}


def test_training_keeps_its_gradients():
    q, k, v = (normal(*shape).requires_grad_() for shape in PACKED)
    with in_a_model_call("triton_int8"), torch.enable_grad():
        host.optimized_attention(q, k, v, 4).sum().backward()
    assert q.grad.any()


@pytest.mark.parametrize("ours_first", [False, True])
def test_another_override_keeps_working_with_our_kernel_under_it(wan, plant, ours_first):
    def doubled(attention, *args, **kwargs):
        return 2 * attention(*args, **kwargs)

    plant(Planted())
    other = with_override(wan.model, doubled)
    both = with_override(patched(wan.model, "planted"), doubled) if ours_first else patched(other, "planted")
    sampled, expected = wan.sample(both), wan.sample(other)
    assert sampled.attention["calls"] == {"planted": 12}
    assert sampled.error_against(expected) < 1e-4 and expected.error_against(wan.sample()) > 0.1


@pytest.mark.parametrize("compile_it", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("layout", "permute_fix"), list(itertools.product(["auto", "NHD", "HND"], ["auto", "always"])))
def test_what_a_kernel_is_handed(plant, layout, permute_fix, compile_it):
    planted = plant(Planted())

    def call(fused, gathered):
        q = fused.view(1, 24, 3, 2, 16).permute(2, 0, 3, 1, 4)[1]  # A permuted HND view, as Flux makes.
        k, v = gathered.chunk(3)[1:]  # Dense HND at an offset, as ring attention gets.
        return host.optimized_attention(q, k, v, 2, skip_reshape=True), (q, k, v)

    torch.compiler.reset()
    with in_a_model_call("planted", layout=layout, permute_fix=permute_fix):
        run = torch.compile(call, fullgraph=True) if compile_it else call
        out, tensors = run(normal(1, 24, 96), normal(3, 2, 40, 16))
    torch.testing.assert_close(out, host.attention_pytorch(*tensors, 2, skip_reshape=True))

    (handed,) = planted.handed
    assert handed.layout == ("HND" if layout == "HND" else "NHD")
    expected = {
        ("NHD", "auto"): [((96, 16, 1), 32), ((16, 640, 1), 1280), ((16, 640, 1), 2560)],
        ("HND", "auto"): [((16, 96, 1), 32), ((640, 16, 1), 1280), ((640, 16, 1), 2560)],
        ("NHD", "always"): [((32, 16, 1), 0)] * 3,
        ("HND", "always"): [((384, 16, 1), 0), ((640, 16, 1), 0), ((640, 16, 1), 0)],
    }
    assert [(x.stride()[1:], x.storage_offset()) for x in handed[:3]] == expected[handed.layout, permute_fix]


def test_a_backend_with_one_layout_gets_its_own_and_the_report_says_so(wan, plant):
    planted = plant(Planted(layouts=("HND",)))
    sampled = wan.sample(patched(wan.model, "planted", layout="NHD"))
    assert {operands.layout for operands in planted.handed} == {"HND"}
    assert "planted has one layout, HND" in sampled.log


@pytest.mark.skipif(not hasattr(host, "AttentionTensorContainer"), reason="this ComfyUI hands no inputs over")
def test_inputs_that_are_handed_over_in_containers(wan, plant, graphs, monkeypatch):
    def handing_over(q, k, v, **kwargs):
        return host.optimized_attention(*map(host.AttentionTensorContainer, (q, k, v)), **kwargs)

    plant(Planted())
    monkeypatch.setattr("comfy.ldm.wan.model.optimized_attention", handing_over)
    for model in (wan.model, compiled(wan.model, fullgraph=True)):
        sampled = wan.sample(patched(model, "planted"))
        assert sampled.attention["calls"] == {"planted": 12}
        wan.assert_matches_stock(sampled, 1e-4)
    assert ran_compiled(sampled)
