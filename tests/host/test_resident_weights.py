"""The short way through a hidden linear layer. The pager's pages are a stand-in: dynamic VRAM needs a GPU."""

import comfy.model_management
import comfy.ops
import pytest
import torch

from sagepatch.nodes.host import compile_scope, fp8_widening, resident_weights, weight_paging
from support.host import Fixture, compiled, ran_compiled
from support.tensors import DEVICE


class Pages:
    def __init__(self):
        self.signature, self.pins = b"loaded", 0

    def fault(self, *_):
        self.pins += self.signature is not None
        return self.signature

    def unpin(self, *_):
        self.pins -= 1


@pytest.fixture
def layer():
    """On the CPU the host computes with `weight`, so the resident copy shows who served a call."""
    paged = comfy.ops.manual_cast.Linear(8, 4).requires_grad_(False)
    paged._v, paged._v_signature = (Pages(), 0, 0), b"loaded"
    paged._v_weight, paged._v_bias = paged.weight.normal_().clone(), paged.bias.normal_().clone()
    return paged


def trusted_shortcut(layer, x):
    forward = resident_weights.Shortcuts().through(layer)
    assert torch.equal(forward(x), layer(x))
    layer._v_weight.zero_()
    assert torch.equal(forward(x), layer.bias.expand(len(x), -1))
    return forward


CHANGES = {
    "evicted and mapped anew": lambda layer: setattr(layer._v[0], "signature", b"others"),
    "no room": lambda layer: setattr(layer._v[0], "signature", None),
    "a new LoRA": lambda layer: setattr(layer, "_v_signature", None),
    "prefetched by the host": lambda layer: setattr(layer, "_prefetch", {}),
    "a weight function": lambda layer: setattr(layer, "weight_function", [torch.clone]),
    "a bias function": lambda layer: setattr(layer, "bias_function", [torch.clone]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_host_serves_whenever_it_has_work_to_do(layer, change):
    x = torch.randn(3, 8)
    forward = trusted_shortcut(layer, x)
    CHANGES[change](layer)
    assert torch.equal(forward(x), layer(x)) and layer._v[0].pins == 0


def test_a_host_that_computes_otherwise_is_never_cut_short(layer):
    x, forward = torch.randn(3, 8), resident_weights.Shortcuts().through(layer)
    layer._v_weight *= 1.0001
    assert all(torch.equal(forward(x), layer(x)) for _ in range(2))


@pytest.mark.parametrize("name", ["forward", "forward_comfy_cast_weights", "cast_bias_weight"])
@pytest.mark.parametrize("everywhere", [True, False])
def test_another_packs_code_is_never_skipped(layer, monkeypatch, name, everywhere):
    owner = comfy.ops if name == "cast_bias_weight" else comfy.ops.disable_weight_init.Linear if everywhere else layer
    original, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    forward = resident_weights.Shortcuts().through(layer)
    for _ in range(3):
        forward(torch.randn(3, 8))
    assert len(calls) == 3


def test_a_layer_with_a_lora_has_a_trial_of_its_own(layer):
    x, shortcuts = torch.randn(3, 8), resident_weights.Shortcuts()
    shortcuts.through(layer)(x)
    layer.weight_lowvram_function, layer._v_weight = object(), layer._v_weight * 2
    assert torch.equal(shortcuts.through(layer)(x), layer(x))


def test_our_own_wrapper_on_another_thread_is_no_obstacle(layer):
    with weight_paging.outside_graphs():
        trusted_shortcut(layer, torch.randn(3, 8))


def test_a_kernel_that_cannot_compile_leaves_the_layer_to_the_host(layer, monkeypatch):
    monkeypatch.setattr(resident_weights, "_product", lambda *_: 1 / 0)
    x, forward = torch.randn(3, 8), resident_weights.Shortcuts().through(layer)
    assert all(torch.equal(forward(x), layer(x)) for _ in range(2)) and layer._v[0].pins == 0


def test_cancel_and_errors_get_through_and_leave_no_page_pinned(layer):
    forward = trusted_shortcut(layer, torch.randn(3, 8))
    with pytest.raises(RuntimeError, match="shapes"):
        forward(torch.randn(3, 9))
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        forward(torch.randn(3, 8))
    assert layer._v[0].pins == 0


@pytest.mark.parametrize("wide", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("narrow", resident_weights.FP8_DTYPES)
@pytest.mark.parametrize("biases", [0, 256, 4100])
def test_every_fp8_value_is_widened_as_torch_does(narrow, wide, biases):
    every = torch.arange(41 * 256, device=DEVICE).to(torch.uint8).view(narrow)
    given = every.view(41, 256), every[16 : 16 + biases] if biases else None
    for ours, source in zip(fp8_widening.widened(*given, wide), given, strict=True):
        torch.testing.assert_close(ours, None if source is None else source.to(wide), rtol=0, atol=0, equal_nan=True)


def test_an_fp8_model_on_a_card_with_fp8(graphs, monkeypatch):
    """Its norms join the graph, and its linear layers are widened by our kernel."""
    flux, widened, kernel = Fixture("flux", torch.float8_e4m3fn), [], fp8_widening.widened
    flux.model.set_model_compute_dtype(torch.float32)  # On a GPU the host would compute in bf16.
    monkeypatch.setattr(compile_scope, "nvidia_generation", lambda device: 89)
    monkeypatch.setattr(resident_weights, "_runs_triton", lambda x: True)
    monkeypatch.setattr(fp8_widening, "widened", lambda *given: widened.append(1) or kernel(*given))
    sampled = flux.sample(compiled(flux.model, fullgraph=True), steps=1)
    assert ran_compiled(sampled) and sampled.error_against(flux.sample(steps=1)) < 1e-4
    assert len(widened) == 2 * (10 + 3) and all("rms_norm" in graph.code for graph in graphs)
