"""The short ways through a hidden linear layer. Pages, streams and buffers are stand-ins: dynamic VRAM needs a GPU."""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import comfy.memory_management
import comfy.model_management
import comfy.ops
import comfy_aimdo.torch
import pytest
import torch
from comfy.model_patcher import LowVramPatch

from sagepatch.nodes.host import compile_part, dynamic_vram, fp8_widening, weight_fetchers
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
    forward = dynamic_vram.Shortcuts().through(layer)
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
    x, forward = torch.randn(3, 8), dynamic_vram.Shortcuts().through(layer)
    layer._v_weight *= 1.0001
    assert all(torch.equal(forward(x), layer(x)) for _ in range(2))


@pytest.mark.parametrize("name", ["forward", "forward_comfy_cast_weights", "cast_bias_weight"])
@pytest.mark.parametrize("everywhere", [True, False])
def test_another_packs_code_is_never_skipped(layer, monkeypatch, name, everywhere):
    owner = comfy.ops if name == "cast_bias_weight" else comfy.ops.disable_weight_init.Linear if everywhere else layer
    original, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    forward = dynamic_vram.Shortcuts().through(layer)
    for _ in range(3):
        forward(torch.randn(3, 8))
    assert len(calls) == 3


def test_a_layer_with_a_lora_has_a_trial_of_its_own(layer):
    x, shortcuts = torch.randn(3, 8), dynamic_vram.Shortcuts()
    shortcuts.through(layer)(x)
    layer.weight_lowvram_function, layer._v_weight = object(), layer._v_weight * 2
    assert torch.equal(shortcuts.through(layer)(x), layer(x))


def test_our_own_wrapper_on_another_thread_is_no_obstacle(layer):
    with weight_fetchers.outside_graphs():
        trusted_shortcut(layer, torch.randn(3, 8))


def test_a_kernel_that_cannot_compile_leaves_the_layer_to_the_host(layer, monkeypatch):
    monkeypatch.setattr(dynamic_vram, "_product", lambda *_: 1 / 0)
    x, forward = torch.randn(3, 8), dynamic_vram.Shortcuts().through(layer)
    assert all(torch.equal(forward(x), layer(x)) for _ in range(2)) and layer._v[0].pins == 0


def test_cancel_and_errors_get_through_and_leave_no_page_pinned(layer):
    forward = trusted_shortcut(layer, torch.randn(3, 8))
    with pytest.raises(RuntimeError, match="shapes"):
        forward(torch.randn(3, 9))
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        forward(torch.randn(3, 8))
    assert layer._v[0].pins == 0


class Buffer:
    def __init__(self):
        self.bytes = torch.zeros(2**13, dtype=torch.uint8)

    def get(self, size, offset):
        return self.bytes[offset : offset + size]


def pin(owner, *tensors):
    gathered = torch.zeros(comfy.memory_management.vram_aligned_size(list(tensors)), dtype=torch.uint8)
    comfy.model_management.cast_to_gathered(tensors, gathered)
    owner._pins = {"emptied": {}, "filled": {"pin": gathered, "registered": True}}


def add_lora(layer, name="weight"):
    difference = torch.randn_like(getattr(layer, name))
    patcher = LowVramPatch(name, {name: [(0.5, (difference,), 1.0, None, None)]})
    pin(patcher, difference)
    setattr(layer, f"{name}_lowvram_function", patcher)


@pytest.fixture
def paged(layer, monkeypatch):
    """A layer without room. `fetches` counts the calls that the host served, and `waits` lists who waited."""
    paged = SimpleNamespace(layer=layer, buffer=Buffer(), fetches=0, waits=[])
    copying = SimpleNamespace(wait_stream=lambda _: paged.waits.append("copy"), as_context=contextlib.nullcontext)
    computing = SimpleNamespace(wait_stream=lambda _: paged.waits.append("product"))

    def own_forward(x):
        paged.fetches += 1
        weight, bias = (
            getattr(layer, f"{name}_lowvram_function", torch.clone)(getattr(layer, name).clone())
            for name in ("weight", "bias")
        )
        return torch.nn.functional.linear(x, weight, bias)

    layer._v_signature = layer._v[0].signature = None
    pin(layer, layer.weight, layer.bias)
    monkeypatch.setattr(dynamic_vram, "_pages_to", lambda x: True)
    monkeypatch.setattr(dynamic_vram, "_is_the_hosts_plain_linear", lambda layer: True)
    monkeypatch.setattr(comfy.model_management, "get_offload_stream", lambda device: copying)
    monkeypatch.setattr(comfy.model_management, "current_stream", lambda device: computing)
    monkeypatch.setattr(comfy.model_management, "get_aimdo_cast_buffer", lambda stream, device: paged.buffer)
    monkeypatch.setattr(comfy_aimdo.torch, "aimdo_to_tensor", lambda part, device: part)
    add_lora(layer)
    add_lora(layer, "bias")
    layer.forward = own_forward
    paged.forward = dynamic_vram.Shortcuts().through(layer)
    paged.forward(torch.randn(3, 8))
    return paged


def test_weights_without_room_are_fetched_and_patched_at_each_call(paged):
    x = torch.randn(3, 8)

    def weaken():
        entries = paged.layer.weight_lowvram_function.patches["weight"]
        entries[0] = (0.1, *entries[0][1:])

    for change in (lambda: None, lambda: add_lora(paged.layer), weaken, lambda: setattr(paged, "buffer", Buffer())):
        change()
        expected, paged.fetches = paged.layer(x), 0
        paged.waits.clear()
        assert all(torch.equal(paged.forward(x), expected) for _ in range(2)) and not paged.fetches
        assert paged.waits == ["product", "copy"] * 2 and paged.layer.weight_lowvram_function.prepared_patches is None


PAGED_CHANGES = {
    "room for them": lambda layer: setattr(layer._v[0], "signature", b"loaded"),
    "the pinned weight is gone": lambda layer: layer._pins["filled"].pop("pin"),
    "the pinned LoRA is gone": lambda layer: delattr(layer.weight_lowvram_function, "_pins"),
    "loaded as another dtype": lambda layer: setattr(layer.weight, "_model_dtype", torch.float8_e4m3fn),
    "a weight function": CHANGES["a weight function"],
    "prefetched by the host": CHANGES["prefetched by the host"],
}


@pytest.mark.parametrize("change", PAGED_CHANGES)
def test_the_host_fetches_whenever_it_has_more_to_do_than_to_copy(paged, change):
    PAGED_CHANGES[change](paged.layer)
    paged.forward(torch.randn(3, 8))
    assert paged.fetches == 2 and paged.layer._v[0].pins == 0


def test_a_buffer_that_the_host_drops_is_freed(paged):
    buffer, paged.buffer = weakref.ref(paged.buffer), None
    gc.collect()
    assert buffer() is None


@pytest.mark.parametrize("wide", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("narrow", dynamic_vram.FP8_DTYPES)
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
    monkeypatch.setattr(compile_part, "nvidia_generation", lambda device: 89)
    monkeypatch.setattr(dynamic_vram, "_runs_triton", lambda x: True)
    monkeypatch.setattr(fp8_widening, "widened", lambda *given: widened.append(1) or kernel(*given))
    sampled = flux.sample(compiled(flux.model, fullgraph=True), steps=1)
    assert ran_compiled(sampled) and sampled.error_against(flux.sample(steps=1)) < 1e-4
    assert len(widened) == 2 * (10 + 3) and all("rms_norm" in graph.code for graph in graphs)
