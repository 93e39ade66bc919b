"""Compile Model stays right after every edit to a workflow, and compiles no more than it must."""

import contextlib
import itertools

import comfy.controlnet
import comfy.ldm.wan.model
import comfy.model_management
import comfy.ops
import comfy.quant_ops
import pytest
import torch
from comfy_extras.nodes_slg import SkipLayerGuidanceDiT
from torch._functorch._aot_autograd.autograd_cache import check_node_safe
from torch.nn.attention import SDPBackend, sdpa_kernel

from sagepatch.compile_patches import warm_up
from sagepatch.nodes.compile_model import SagePatchCompile
from sagepatch.nodes.host import written_out
from support.host import Fixture, compiled, patched, ran_compiled, random_models, with_controlnet, with_override
from support.tensors import DEVICE

TOLERANCE = 1e-4


def lora(model, seed=2, strength=1.0):
    return random_models.with_random_lora(model, 4, seed, strength)


def assert_equals_eager(fixture, ours, eager, **options):
    """And the edit must matter: stock is far from both."""
    sampled, expected = fixture.sample(ours, **options), fixture.sample(eager, **options)
    assert ran_compiled(sampled) and sampled.error_against(expected) < TOLERANCE
    assert eager is fixture.model or expected.error_against(fixture.sample(**options)) > 30 * TOLERANCE


@pytest.mark.parametrize("name", ["flux", "wan"])
def test_no_graph_break_and_no_graph_for_a_new_seed_or_step_count(small, graphs, name):
    fixture = small(name)
    orders = [compiled(patched(fixture.model, "native")), patched(compiled(fixture.model), "native")]
    for model, options in itertools.product(orders, [{}, {"seed": 2}, {"steps": 3}]):
        sampled = fixture.sample(model, **options)
        assert ran_compiled(sampled) and sampled.attention["calls"]["native"]
        fixture.assert_matches_stock(sampled, TOLERANCE, **options)
    assert len(graphs) == {"flux": 2, "wan": 1}[name]
    assert all("sagepatch.attention" in graph.code for graph in graphs)


def test_loras_added_swapped_reweighted_and_removed(flux, graphs):
    keys = list(flux.model.model.state_dict())
    assert_equals_eager(flux, compiled(flux.model), flux.model)
    for seed, strength in [(2, 1.0), (3, 1.0), (3, 0.5)]:
        eager = lora(flux.model, seed, strength)
        assert_equals_eager(flux, compiled(eager), eager)
        assert_equals_eager(flux, lora(compiled(flux.model), seed, strength), eager)
    assert_equals_eager(flux, compiled(flux.model), flux.model)
    assert len(graphs) == 2 and list(flux.model.model.state_dict()) == keys
    assert not any("forward" in vars(module) for module in flux.model.model.modules())


def test_skip_layer_guidance_added_later(wan, graphs):
    def guided(model):
        return SkipLayerGuidanceDiT.execute(model, 3.0, 0.0, 1.0, "1", "")[0]

    assert_equals_eager(wan, compiled(wan.model), wan.model, cfg=2.0)
    assert_equals_eager(wan, compiled(guided(wan.model)), guided(wan.model), cfg=2.0)


def test_another_override_added_swapped_and_removed(wan, graphs):
    def scaled(factor):
        return with_override(wan.model, lambda attention, *args, **kwargs: attention(*args, **kwargs) * factor)

    for eager in (wan.model, scaled(0.5), scaled(0.0), wan.model):
        assert_equals_eager(wan, compiled(eager), eager)


def test_a_unet_patch_for_one_position(small, graphs):
    unet = small("sd15")
    assert_equals_eager(unet, compiled(unet.model), unet.model)
    edited = unet.model.clone()
    edited.set_model_attn1_replace(lambda q, k, v, options: v * 3, "output", 0)
    sampled = unet.sample(compiled(edited))
    assert (sampled.compile["compiled_calls"], sampled.compile["eager_calls"]) == (4, 2)
    assert sampled.error_against(unet.sample(edited)) < TOLERANCE < sampled.error_against(unet.sample()) / 30


def test_a_patch_between_unet_blocks_costs_no_graph_for_each(small, graphs):
    unet = small("sd15")
    edited = unet.model.clone()
    edited.set_model_output_block_patch(lambda x, skip, options: (x * 1.5, skip))
    assert_equals_eager(unet, compiled(edited), edited)
    assert len(graphs) == 1


@pytest.mark.parametrize("scope", ["blocks", "model"])
def test_a_patch_inside_the_blocks_runs_once_for_each_call(flux, graphs, scope):
    edited, calls = flux.model.clone(), []
    edited.set_model_attn1_patch(lambda q, k, v, **_: calls.append(1) or {"v": v * len(calls)})
    sampled, count = flux.sample(compiled(edited, scope=scope)), len(calls)
    calls.clear()
    assert torch.equal(sampled.latent, flux.sample(edited).latent) and len(calls) == count
    assert "patches it from inside" in sampled.log and not graphs


def test_the_whole_model_as_one_graph(flux, graphs):
    sampled = flux.sample(compiled(flux.model, scope="model"))
    assert sampled.compile["compiled_calls"] == 2 and sampled.error_against(flux.sample()) < TOLERANCE


def test_a_hook_on_one_blocks_layer(wan, graphs):
    plain = wan.sample(compiled(wan.model))
    with wan.model.model.diffusion_model.blocks[1].self_attn.register_forward_hook(lambda _, __, out: out * 3):
        sampled = wan.sample(compiled(wan.model))
        assert ran_compiled(sampled) and sampled.error_against(wan.sample()) < TOLERANCE
    assert sampled.error_against(plain) > 30 * TOLERANCE


@pytest.mark.parametrize("name", ["wan", "z-image"])
def test_paged_weights_stay_outside_the_graphs(graphs, monkeypatch, name):
    """Stands in for dynamic VRAM, which needs a GPU."""
    fixture, traced = Fixture(name), []
    expected = fixture.sample()

    def pager(layer, x, **_):
        if layer.weight is not None:
            traced.append(torch.compiler.is_dynamo_compiling())
        return layer.weight, getattr(layer, "bias", None), None

    for layer in fixture.model.model.diffusion_model.modules():
        if hasattr(layer, "comfy_cast_weights"):
            layer.comfy_cast_weights = True
            if layer.weight is not None:
                layer._v = object()
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", pager)
    monkeypatch.setattr(comfy.model_management, "load_models_gpu", lambda *_, **__: None)
    sampled = fixture.sample(compiled(fixture.model, fullgraph=name == "wan"))
    assert ran_compiled(sampled) and sampled.error_against(expected) < TOLERANCE
    assert traced and not any(traced) and comfy.ops.cast_bias_weight is pager


def test_traced_rope_hands_attention_its_queries_token_by_token(flux, graphs):
    flux.sample(compiled(patched(flux.model, "native")), steps=1)
    calls = [node for graph in graphs for node in graph.graph.nodes if "sagepatch.attention" in str(node.target)]
    assert len(calls) == 2 and all(call.args[0].meta["example_value"].is_contiguous() for call in calls)


def test_a_controlnet(small, graphs):
    unet = small("sd15")
    conditions = with_controlnet(unet)
    sampled = unet.sample(compiled(patched(unet.model, "native")), conditions=conditions)
    expected = unet.sample(conditions=conditions)
    assert (
        ran_compiled(sampled)
        and sampled.error_against(expected) < TOLERANCE < expected.error_against(unet.sample()) / 30
    )
    assert sampled.attention["calls"] == {"native": 12}  # The UNet's alone.


def test_two_compile_nodes_on_one_loader_keep_their_own_settings(wan, graphs):
    static, dynamic = compiled(wan.model, shapes="static"), compiled(wan.model, shapes="dynamic")
    new = [wan.sample(model, latent=(16, 2, 14, w)).compile["graphs"] for w in (16, 20) for model in (static, dynamic)]
    assert new == [1, 1, 1, 0]


def test_a_multi_gpu_clone_runs_its_own_blocks(wan, graphs):
    ours = compiled(wan.model)
    wan.sample(ours)
    with torch.inference_mode():
        clone = ours.deepclone_multigpu()
    assert clone.model is not ours.model
    assert_equals_eager(wan, lora(clone), lora(wan.model))
    assert len(graphs) == 1


@pytest.mark.parametrize("shapes", ["auto", "dynamic"])
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_twenty_sizes_over_twenty_prompts(small, graphs, name, shapes):
    fixture = small(name)
    model = compiled(patched(fixture.model, "native"), shapes=shapes)
    new_graphs, reasons = [], []
    for turn in range(20):
        # The first has as many image tokens as text tokens.
        latent = (*fixture.architecture.latent[:-2], 8, 10 + 2 * turn)
        sizes = {"latent": latent, "text": ((20 if name == "flux" else 40) + 3 * turn, 64), "steps": 1}
        sampled = fixture.sample(model, **sizes)
        assert ran_compiled(sampled) and sampled.error_against(fixture.sample(**sizes)) < TOLERANCE
        new_graphs.append(sampled.compile["graphs"])
        reasons += sampled.compile["reasons"]
    assert not any(new_graphs[2 if shapes == "auto" else 1 :])
    assert set(reasons) == {"first use"} | ({"new resolution or prompt length"} if shapes == "auto" else set())


@pytest.mark.parametrize("share", [0.01, 0.5])
def test_a_lora_on_a_partly_loaded_model_needs_one_graph(graphs, monkeypatch, share):
    wan = Fixture("wan")

    def load_partly(models, **_):
        for model in models:
            model.unpatch_model(model.offload_device)
            model.patch_model(model.load_device, lowvram_model_memory=model.model_size() * share)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", load_partly)
    for seed in (2, 3):
        eager = lora(wan.model, seed)
        sampled = wan.sample(compiled(eager, fullgraph=True))
        assert sum(bool(getattr(m, "weight_function", None)) for m in wan.model.model.modules()) > 5
        assert ran_compiled(sampled) and sampled.error_against(wan.sample(eager)) < TOLERANCE
    assert sampled.error_against(wan.sample()) > 30 * TOLERANCE
    assert len(graphs) == 1 and "sagepatch.opaque_layer" in graphs[0].code


@pytest.mark.parametrize(("name", "cuda", "traced"), [("flux", True, True), ("wan", False, True), ("wan", True, False)])
def test_rope_is_traced_and_kitchen_is_left_as_it_was(small, graphs, monkeypatch, name, cuda, traced):
    monkeypatch.setattr(written_out, "kitchen_has_cuda", lambda: cuda)
    fixture, before = small(name), dict(vars(comfy.quant_ops.ck))
    assert_equals_eager(fixture, compiled(fixture.model), fixture.model)
    assert {"comfy_kitchen" not in graph.code for graph in graphs} == {traced}
    assert vars(comfy.quant_ops.ck) == before


def test_rotations_for_more_tokens_go_to_kitchen():
    x, rotations = torch.randn(1, 2, 5, 8, device=DEVICE), torch.randn(1, 1, 7, 4, 2, 2, device=DEVICE)
    expected = comfy.quant_ops.ck.apply_rope1(x, rotations[:, :, :5])
    with written_out.while_tracing():
        traced = torch.compile(comfy.quant_ops.ck.apply_rope1, backend="eager", fullgraph=True)
        for given in (rotations, rotations[:, :, :5]):
            torch.testing.assert_close(traced(x, given), expected)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="torch 2.7 cannot be told that a function is safe to cache")
def test_a_graph_that_chooses_its_sdpa_kernel_can_be_cached(wan, graphs):
    def choosing(attention, *args, **kwargs):
        with sdpa_kernel([SDPBackend.MATH]):
            return attention(*args, **kwargs)

    graphs.backend = lambda graph: [check_node_safe(node) for node in graph.graph.nodes] and graph.forward
    sampled = wan.sample(compiled(with_override(wan.model, choosing), fullgraph=True))
    assert ran_compiled(sampled) and "_sdpa_kernel" in graphs[0].code


def test_a_valid_prompt_starts_the_warm_up_and_the_sampler_waits_for_it(wan, graphs, monkeypatch):
    events = []
    monkeypatch.setattr(warm_up, "begin", lambda: events.append("begin"))
    monkeypatch.setattr(warm_up, "wait", lambda: events.append(f"wait with {len(graphs)} graphs"))
    assert "Unknown mode" in SagePatchCompile.validate_inputs(mode="fastest") and not events
    assert SagePatchCompile.validate_inputs(mode="default") is True
    assert ran_compiled(wan.sample(compiled(wan.model))) and events == ["begin", "wait with 0 graphs"]


@pytest.mark.parametrize("scope", ["blocks", "model"])
@pytest.mark.parametrize("overridden", [False, True])
def test_a_second_run_with_both_nodes_needs_no_graph(wan, graphs, scope, overridden):
    model = with_override(wan.model, lambda attention, *a, **k: attention(*a, **k)) if overridden else wan.model
    runs = [wan.sample(compiled(patched(model, "native"), scope=scope)) for _ in range(2)]
    assert all(map(ran_compiled, runs)) and runs[0].compile["reasons"] == ["first use"]
    assert len(graphs) == runs[0].compile["graphs"]


@pytest.mark.parametrize("graph_break", [False, True], ids=["in one graph", "in several"])
@pytest.mark.parametrize("change", ["a method of a class", "a function", "a global hook", "a method of one layer"])
def test_no_graph_is_stale_after_a_pack_changes_code(graphs, monkeypatch, change, graph_break):
    wan, attention, rotate = Fixture("wan"), comfy.ldm.wan.model.WanSelfAttention, comfy.ldm.wan.model.apply_rope1
    own, blocks = attention.forward, wan.model.model.diffusion_model.blocks
    for block in blocks if graph_break else ():
        block.norm1.register_forward_hook(torch.compiler.disable(lambda _, __, out: out))
    before = wan.sample(compiled(wan.model))
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(monkeypatch.context())
        if change == "a method of a class":
            patch.setattr(attention, "forward", lambda *a, **k: own(*a, **k) * 0.1)
        elif change == "a function":
            patch.setattr(comfy.ldm.wan.model, "apply_rope1", lambda x, freqs: rotate(x, freqs) * 2)
        elif change == "a global hook":
            weakened = lambda module, _, out: out * 0.3 if isinstance(module, torch.nn.GELU) else None  # noqa: E731
            stack.enter_context(torch.nn.modules.module.register_module_forward_hook(weakened))
        else:
            patch.setitem(vars(blocks[1].norm2), "forward", torch.tanh)
        sampled, expected = wan.sample(compiled(wan.model)), wan.sample()
    assert ran_compiled(sampled) and sampled.error_against(expected) < TOLERANCE < before.error_against(expected) / 30
    after = wan.sample(compiled(wan.model))
    assert torch.equal(after.latent, before.latent) and not after.compile["graphs"]


def test_nor_after_a_class_is_patched_in_the_middle_of_a_run(wan, graphs, monkeypatch):
    def sample(model):
        with monkeypatch.context() as patch:
            weaken = lambda *_: patch.setattr(attention, "forward", weakened)  # noqa: E731
            return wan.sample(model, callback=weaken)

    attention = comfy.ldm.wan.model.WanSelfAttention
    own, weakened = attention.forward, lambda *a, **k: own(*a, **k) * 0.1
    sampled, expected = sample(compiled(wan.model)), sample(wan.model)
    assert ran_compiled(sampled)
    assert sampled.error_against(expected) < TOLERANCE < wan.sample().error_against(expected) / 30
