"""We replace ComfyUI's default attention, wherever it is called from, and nothing that somebody chose."""

import functools
import logging
from types import SimpleNamespace
from unittest import mock

import comfy.sample
import comfy.samplers
import pytest
import torch
from comfy.ldm.modules import attention as host
from comfy.ldm.wan import model as wan_file
from comfy_extras.nodes_custom_sampler import DualModelGuider

from sagepatch.nodes.attention_patch import SagePatchAttention
from sagepatch.runtime import verdict
from support.host import Fixture, compiled, kept, listening, patched, ran_compiled, random_models, with_override
from support.planted import Planted

needs_the_backend_node = pytest.mark.skipif(
    not hasattr(comfy.model_patcher.ModelPatcher, "set_model_optimized_attention"),
    reason="this ComfyUI has no Model Attention Backend",
)


@pytest.fixture(params=["node", "flag"])
def way_in(request, plant, take_over):
    plant(Planted())
    if request.param == "node":
        return SimpleNamespace(is_node=True, apply=lambda model: patched(model, "planted"))
    take_over("planted")
    return SimpleNamespace(is_node=False, apply=kept)


def around_each_call(model, context):
    def wrapper(apply_model, call):
        with context():
            return apply_model(call["input"], call["timestep"], **call["c"])

    model = model.clone()
    model.set_model_unet_function_wrapper(wrapper)
    return model


def windowed_into(calls):
    """Self-attention over near tokens alone. It hands cross-attention down, as Radial Attention does."""

    def windowed(q, k, v, heads, **named):
        if q.shape != k.shape:
            return host.optimized_attention(q, k, v, heads, **named)
        calls.append(None)
        place = torch.arange(q.shape[1], device=q.device)
        return host.attention_pytorch(q, k, v, heads, **named | {"mask": (place[:, None] - place).abs() < 4})

    return host.wrap_attn(windowed)


def test_another_packs_function_keeps_its_calls_and_we_get_those_it_hands_down(wan, way_in):
    calls = []
    windowed = windowed_into(calls)
    sparse = around_each_call(wan.model, lambda: mock.patch.object(wan_file, "optimized_attention", windowed))
    sampled = wan.sample(way_in.apply(sparse))
    assert len(calls) == 6 and sampled.attention["calls"] == {"planted": 6}
    assert "chosen by test_chosen_attention.py keeps its calls" in sampled.attention["notes"][0]
    places = torch.arange(112)
    mask = (places[:, None] - places).abs() < 4

    def by_hand(_, q, k, v, heads, **named):
        return host.attention_pytorch(q, k, v, heads, mask.to(q.device) if q.shape == k.shape else None)

    assert sampled.error_against(wan.sample(with_override(wan.model, by_hand))) < 1e-4
    assert wan_file.optimized_attention is host.optimized_attention is host.attention_pytorch


def test_a_function_that_has_kept_the_default_hands_its_calls_down_to_us(wan, way_in, monkeypatch):
    original = wan_file.optimized_attention

    def theirs(q, k, *args, **named):
        return (host.attention_pytorch if q.shape == k.shape else original)(q, k, *args, **named)

    monkeypatch.setattr(wan_file, "optimized_attention", theirs)
    assert wan.sample(way_in.apply(wan.model)).attention["calls"] == {"planted": 6}
    assert original is host.attention_pytorch


def test_a_function_in_a_file_that_holds_no_layer_runs_as_often_as_under_stock(flux, take_over, monkeypatch):
    calls = []
    theirs = lambda *args, **named: calls.append(None) or host.attention_pytorch(*args, **named)  # noqa: E731
    monkeypatch.setattr("comfy.ldm.flux.math.optimized_attention", theirs)
    take_over("auto")
    assert "chosen by test_chosen_attention.py took every call" in flux.sample().log and len(calls) == 8


def test_a_wrapper_that_calls_the_network_by_itself(wan, way_in):
    model = wan.model.clone()
    model.add_wrapper_with_key("diffusion_model", "own", lambda run, *a, **k: run.class_obj._forward(*a, **k))
    assert wan.sample(way_in.apply(model), steps=3).attention["calls"] == {"planted": 12}  # From the second step on.


def test_an_override_that_takes_every_call_is_named_and_toasts_only_on_the_node(wan, way_in):
    selfish = with_override(wan.model, lambda _, *args, **kwargs: host.attention_pytorch(*args, **kwargs))
    with listening() as records:
        sampled = wan.sample(way_in.apply(selfish))
    assert sampled.attention["notes"] == [
        "The attention chosen by test_chosen_attention.py took every call. No action is needed."
    ]
    assert "took every attention call" in sampled.attention["verdict"]["not_compared"]
    assert any(record.levelno >= logging.WARNING for record in records) == way_in.is_node


def test_model_sparse_attention_hands_its_dense_calls_down_to_us(wan, way_in):
    """Stands in for that node of ComfyUI 0.45, which calls the function that it is given for the calls it declines."""
    calls = []
    windowed = windowed_into(calls)

    def override(dense, q, k, *args, **named):
        return (windowed if q.shape == k.shape else dense)(q, k, *args, **named)

    override.__module__ = "comfy_extras.nodes_sparse_attention"
    report = wan.sample(way_in.apply(with_override(wan.model, override))).attention
    assert len(calls) == 6 and report["calls"] == {"planted": 6}
    assert "chosen by Model Sparse Attention keeps its calls" in report["notes"][0]


def test_a_step_cache_that_hands_the_blocks_no_options(wan, way_in):
    network = wan.model.model.diffusion_model

    def forward(*given, transformer_options, **named):
        return type(network).forward_orig(network, *given, transformer_options={}, **named)

    cached = around_each_call(wan.model, lambda: mock.patch.object(network, "forward_orig", forward))
    assert wan.sample(way_in.apply(cached)).attention["calls"] == {"planted": 12}


def test_a_model_that_passes_no_options(small, way_in, monkeypatch):
    pixart, file = small("pixart"), "comfy.ldm.pixart.blocks.optimized_attention"
    sampled = pixart.sample(way_in.apply(pixart.model))
    monkeypatch.setattr(file, host.attention_basic)
    stock = pixart.sample()
    monkeypatch.setattr(file, lambda *args, **named: host.attention_basic(*args, **named) * 0)
    assert sampled.attention["calls"] == {"planted": 8}
    assert sampled.error_against(stock) < 1e-4 < pixart.sample().error_against(stock) / 3


def test_a_model_with_attention_of_its_own(wan, monkeypatch):
    monkeypatch.setattr(wan_file, "optimized_attention", host.attention_basic)
    assert "0 calls.\n  This model computes attention itself" in wan.sample(patched(wan.model, "native")).log


@pytest.fixture
def checkpoints_choice(wan, monkeypatch):
    """Stands in for ComfyUI 0.45, whose `wrap_attn` takes an override, else a layer's own choice, else the default."""
    calls, choice, wrap_attn = [], torch.nn.Module(), host.wrap_attn

    def with_preference(function):
        wrapped = wrap_attn(function)

        @functools.wraps(function)
        def attention(*args, preferred_attention=None, **named):
            if preferred_attention is None or "optimized_attention_override" in named["transformer_options"]:
                return wrapped(*args, **named)
            return preferred_attention.function(*args, **named)

        return attention

    def preferring(layer, *args, **named):
        default = wan_file.optimized_attention
        with mock.patch.object(wan_file, "optimized_attention", functools.partial(default, preferred_attention=choice)):
            return type(layer).forward(layer, *args, **named)

    default = with_preference(host.attention_pytorch.__wrapped__)
    monkeypatch.setattr(host, "wrap_attn", with_preference)
    for file in (host, wan_file):
        monkeypatch.setattr(file, "optimized_attention", default)
    choice.function = lambda *args, **named: calls.append(None) or host.attention_pytorch(*args, **named)
    for block in wan.model.model.diffusion_model.blocks:
        monkeypatch.setitem(block.self_attn._modules, "comfy_attention", choice)
        monkeypatch.setitem(vars(block.self_attn), "forward", functools.partial(preferring, block.self_attn))
    return choice, calls


@pytest.mark.parametrize("method", ["comfy_kitchen_sol", "comfy_kitchen_int8"])
def test_only_the_node_takes_over_from_a_checkpoints_kernel_and_only_a_dense_one(
    wan, way_in, checkpoints_choice, method
):
    choice, calls = checkpoints_choice
    choice.method = method
    report = wan.sample(way_in.apply(wan.model)).attention
    is_taken_over = way_in.is_node and method == "comfy_kitchen_int8"
    assert (len(calls), report["calls"]) == ((0, {"planted": 12}) if is_taken_over else (6, {"planted": 6}))
    assert f"the checkpoint's {method} {'too' if is_taken_over else 'keeps its calls'}" in report["notes"][-1]


@pytest.fixture
def backend_node(monkeypatch):
    """Model Attention Backend with a kernel that takes its inputs from containers, as Kitchen's does."""
    calls = []

    def from_containers(q, k, v, *args, **named):
        calls.append(None)
        return host.attention_basic(q.take(), k.take(), v.take(), *args, **named)

    def handing_over(q, k, v, **named):
        return host.optimized_attention(*map(host.AttentionTensorContainer, (q, k, v)), **named)

    def apply(model):
        model = model.clone()
        model.set_model_optimized_attention(host.attention_split)
        return model

    monkeypatch.setattr(host.attention_split, "container_function", from_containers)
    monkeypatch.setattr(wan_file, "optimized_attention", handing_over)
    return apply, calls


@needs_the_backend_node
def test_only_the_node_takes_over_from_an_earlier_model_attention_backend(wan, way_in, backend_node):
    apply, calls = backend_node
    report = wan.sample(way_in.apply(apply(wan.model))).attention
    assert (len(calls), report["calls"]) == ((0, {"planted": 12}) if way_in.is_node else (12, {}))
    said = "Model Attention Backend's attention_split too" if way_in.is_node else "Model Attention Backend took every"
    assert any(said in note for note in report["notes"])


@needs_the_backend_node
def test_a_later_model_attention_backend_keeps_its_calls(wan, backend_node):
    apply, calls = backend_node
    assert not wan.sample(apply(patched(wan.model, "native"))).attention["calls"] and len(calls) == 12


@needs_the_backend_node
def test_a_kernel_that_was_taken_over_is_the_one_to_beat(wan, monkeypatch, fresh_cache):
    monkeypatch.setattr(verdict, "LEAST_GAIN", 100)
    model = wan.model.clone()
    model.set_model_optimized_attention(host.attention_split)
    sampled = wan.sample(SagePatchAttention.execute(model)[0])
    assert "gains nothing" in sampled.attention["stepped_aside"]
    assert sampled.error_against(wan.sample(model)) == 0 < sampled.error_against(wan.sample())


@needs_the_backend_node
def test_blocks_compile_after_a_kernel_was_taken_over(small, plant, graphs):
    plant(Planted())
    unet = small("sd15")
    model = unet.model.clone()
    model.set_model_optimized_attention(host.attention_split)
    sampled = unet.sample(compiled(patched(model, "planted"), fullgraph=True))
    assert ran_compiled(sampled) and sampled.attention["calls"] == {"planted": 12}


def test_exact_stays_exact_when_a_pack_has_replaced_torchs_function(wan, monkeypatch, fresh_cache):
    stock, sdpa = wan.sample(), torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(verdict, "LEAST_GAIN", 100)
    exact = SagePatchAttention.execute(wan.model, precision="exact")[0]
    assert wan.sample(exact).attention["stepped_aside"]
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: sdpa(*a, **k) * 1.05)
    sampled = wan.sample(exact)
    assert sampled.error_against(stock) < 1e-5 and wan.sample().error_against(stock) > 1e-3


@pytest.mark.parametrize("positive", [None, "planted"])
def test_the_negative_model_of_a_dual_guider_has_its_own_nodes_settings(wan, plant, positive):
    planted, negative = plant(Planted()), patched(Fixture("wan").model, "native")
    conditions, latent = random_models.random_inputs(wan.architecture)
    first = patched(wan.model, positive) if positive else wan.model
    guider = DualModelGuider.execute(first, conditions, 3.0, negative, conditions)[0]
    for _ in range(2):
        noise, sigmas = comfy.sample.prepare_noise(latent["samples"], 1), torch.tensor([1.0, 0.5, 0.0])
        with torch.inference_mode(), listening() as records:
            guider.sample(noise, latent["samples"], comfy.samplers.sampler_object("euler"), sigmas, disable_pbar=True)
        served = [record.sagepatch["attention"]["calls"] for record in records if hasattr(record, "sagepatch")]
        assert served == [{"native": 12}, *[{"planted": 12}] * bool(positive)]
    assert bool(planted.handed) == bool(positive)
