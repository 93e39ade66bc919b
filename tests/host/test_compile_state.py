"""Compile Model checks each new graph by running it more than once. Nothing that keeps state may notice."""

import contextlib
import functools
import itertools
import types

import comfy.samplers
import pytest
import torch
from comfy_extras.nodes_easycache import EasyCacheNode

from sagepatch.compile_patches.cache import CompileCache
from support.host import Fixture, compiled, patched, ran_compiled, with_override

TOLERANCE = 1e-4


def with_forward(model, path, around):
    """As nodes replace a module's `forward`: by an object patch."""
    module, clone = model.get_model_object(f"diffusion_model.{path}"), model.clone()

    own = type(module).forward

    def forward(self, *args, **kwargs):
        return around(functools.partial(own, self), *args, **kwargs)

    clone.add_object_patch(f"diffusion_model.{path}.forward", types.MethodType(forward, module))
    return clone


@pytest.fixture
def small():
    """Not shared: taking an object patch off leaves a bound method on the module, which costs other tests a graph."""
    return Fixture


@pytest.fixture
def frame_by_frame(small, monkeypatch):
    monkeypatch.setattr(comfy.samplers, "sampler_object", lambda _: comfy.samplers.ksampler("ar_video"))
    return small("causal-wan")


def test_causal_wan_with_both_nodes(frame_by_frame, graphs):
    sampled = frame_by_frame.sample(compiled(patched(frame_by_frame.model, "native")))
    assert ran_compiled(sampled) and sampled.error_against(frame_by_frame.sample()) < TOLERANCE


@pytest.mark.parametrize(
    "backend",
    [lambda graph: 1 / 0, lambda graph: lambda *inputs: [x * 2 for x in graph(*inputs)]],
    ids=["compiler error", "miscompiled"],
)
def test_causal_wan_keeps_its_caches_when_compiling_fails(frame_by_frame, graphs, backend):
    graphs.backend = backend
    sampled = frame_by_frame.sample(compiled(frame_by_frame.model))
    assert sampled.error_against(frame_by_frame.sample()) < TOLERANCE and "runs uncompiled" in sampled.log


@pytest.mark.parametrize("traced", [True, False], ids=["traced", "hidden from the compiler"])
@pytest.mark.parametrize("place", ["override", "blocks.0", "blocks.1.cross_attn"])
def test_a_patch_that_counts_its_calls(wan, graphs, place, traced):
    state = types.SimpleNamespace(calls=0)

    def count():
        state.calls += 1
        return 1 + state.calls % 2

    factor = count if traced else torch.compiler.disable(count)

    def counting(proceed, *args, **kwargs):
        return factor() * proceed(*args, **kwargs)

    edited = with_override(wan.model, counting) if place == "override" else with_forward(wan.model, place, counting)
    sampled, calls, state.calls = wan.sample(compiled(edited)), state.calls, 0
    assert sampled.error_against(wan.sample(edited)) < TOLERANCE and state.calls == calls and ran_compiled(sampled)


@pytest.mark.parametrize("graph_break", [False, True], ids=["in one graph", "in several"])
def test_a_miscompiled_block_around_a_patch(flux, graphs, graph_break):
    calls = []

    def counting(attention, *args, **kwargs):
        calls.append(1)
        return attention(*args, **kwargs)

    graphs.backend = lambda graph: lambda *inputs: [x.mul_(2) for x in graph(*inputs)]
    edited = with_override(flux.model, torch.compiler.disable(counting) if graph_break else counting)
    sampled = flux.sample(compiled(edited))
    assert len(calls) == 8 and sampled.compile["compiled_calls"] == 0 and "a newer torch" in sampled.log
    assert sampled.error_against(flux.sample()) < TOLERANCE


@pytest.mark.parametrize(
    ("failing", "words"),
    [(lambda: 1 / 0, "the compiler failed"), (lambda: lambda *inputs: 1 / 0, "its compiled form failed")],
    ids=["in compiling", "in running"],
)
def test_an_error_after_a_patch_has_run(wan, graphs, failing, words):
    calls = []

    def counting(attention, *args, **kwargs):
        calls.append(1)
        return attention(*args, **kwargs) * (1 + len(calls) % 2)

    graphs.backend = lambda graph: failing() if calls else graph.forward
    edited = with_override(wan.model, torch.compiler.disable(counting))
    sampled = wan.sample(compiled(edited))
    assert len(calls) == 12 and words in sampled.log and "ZeroDivisionError" in sampled.log
    assert sampled.error_against(wan.sample(edited)) < TOLERANCE


def test_a_miscompiled_block_that_only_writes_to_its_input(graphs, monkeypatch):
    """As LTX-2's blocks do, whose graphs therefore return nothing."""

    def adding_in_place(block, img, txt, **_):
        img.add_(block.img_mlp(img))
        return img, txt

    def twice_without_results(graph):
        return lambda *inputs: graph(*inputs) or graph(*inputs)

    flux = Fixture("flux")
    monkeypatch.setattr(type(flux.model.model.diffusion_model.double_blocks[0]), "forward", adding_in_place)
    edited = with_override(flux.model, lambda attention, *a, **k: attention(*a, **k))
    graphs.backend = twice_without_results
    sampled = flux.sample(compiled(edited))
    assert sampled.error_against(flux.sample(edited)) < TOLERANCE and sampled.compile["check_failed"]


def test_a_miscompiled_graph_that_writes_where_its_operations_do_not(wan, graphs):
    def doubling_the_prompt(graph):
        def run(*inputs):
            outputs = graph(*inputs)
            next(x for x in inputs if torch.is_tensor(x) and x.shape[:2] == (1, 20)).mul_(2)
            return outputs

        return run

    graphs.backend = doubling_the_prompt
    sampled = wan.sample(compiled(with_override(wan.model, lambda attention, *a, **k: attention(*a, **k))))
    assert sampled.compile["check_failed"] and sampled.error_against(wan.sample()) < TOLERANCE


def test_a_patch_that_writes_to_one_of_two_views(wan, graphs):
    @torch.compiler.disable
    def with_its_start(attention, *args, **kwargs):
        out = attention(*args, **kwargs).contiguous()
        return out, out[:, :4]

    def scaling(*args, **kwargs):
        out, start = with_its_start(*args, **kwargs)
        return start.abs().mean() + out.mul_(1.5)

    edited = with_override(wan.model, scaling)
    sampled = wan.sample(compiled(edited))
    assert ran_compiled(sampled) and sampled.error_against(wan.sample(edited)) < TOLERANCE


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_a_patch_that_wraps_a_kernel_of_its_own(wan, graphs, dtype):
    """Its graph ends in an unwritten buffer, and in quantised values."""
    leftovers, empty_like = itertools.count(1), torch.empty_like

    def with_leftovers(graph):
        for node in graph.graph.find_nodes(op="call_function", target=empty_like):
            node.target = lambda x: torch.full_like(x, next(leftovers))
        graph.recompile()
        return graph.forward

    @torch.compiler.disable
    def kernel(attention, out, x, args, kwargs):
        out.copy_(attention(x.float(), *args, **kwargs))

    def wrapper(attention, x, *args, **kwargs):
        out = torch.empty_like(x)
        kernel(attention, out, x.to(dtype), args, kwargs)
        return out

    graphs.backend, edited = with_leftovers, with_forward(wan.model, "blocks.0.self_attn", wrapper)
    sampled = wan.sample(compiled(edited))
    assert ran_compiled(sampled) and sampled.error_against(wan.sample(edited)) < 10 * TOLERANCE and next(leftovers) > 2


@pytest.mark.parametrize("strength", [0.5, 0.01])
def test_a_patch_that_draws_random_numbers(wan, graphs, strength):
    def noisy(attention, *args, **kwargs):
        out = attention(*args, **kwargs)
        return out * (1 + strength * torch.randn_like(out))

    edited = with_override(wan.model, noisy)
    sampled = wan.sample(compiled(patched(edited, "native")))
    assert sampled.error_against(wan.sample(edited)) < TOLERANCE and not sampled.compile["fallbacks"]
    assert sampled.attention["calls"] == {"native": 12}


def test_a_compiler_that_draws_random_numbers_of_its_own(wan, graphs):
    graphs.backend = lambda graph: lambda *inputs: (torch.rand(1), graph(*inputs))[1]
    assert ran_compiled(wan.sample(compiled(wan.model)))


def test_inductor_around_a_patch(graphs, small, monkeypatch):
    monkeypatch.undo()  # Real Inductor, which edits the graph that it is given.
    wan = small("wan")
    edited = with_override(wan.model, lambda attention, *args, **kwargs: attention(*args, **kwargs) / 2)
    sampled = wan.sample(compiled(patched(edited, "native")))
    assert ran_compiled(sampled) and sampled.error_against(wan.sample(edited)) < TOLERANCE
    assert sampled.attention["calls"] == {"native": 12}


@pytest.mark.parametrize("scope", ["blocks", "model"])
def test_a_replaced_forward_without_state_is_compiled(wan, graphs, scope):
    edited = with_forward(wan.model, "blocks.1.cross_attn", lambda proceed, *a, **k: proceed(*a, **k) * 3)
    sampled = wan.sample(compiled(patched(edited, "native"), scope=scope))
    assert ran_compiled(sampled)
    assert sampled.error_against(wan.sample(edited)) < TOLERANCE < sampled.error_against(wan.sample()) / 30


@pytest.mark.parametrize("inside", ["", ".attn1"])
def test_a_replaced_unet_forward_knows_its_position(small, graphs, inside):
    def by_position(proceed, *args, **kwargs):
        return proceed(*args, **kwargs) * (3 if kwargs["transformer_options"].get("block") else 1)

    unet = small("sd15")
    modules = unet.model.model.diffusion_model.named_modules()
    path = next(name for name, _ in modules if name.endswith("transformer_blocks.0"))
    edited = with_forward(unet.model, path + inside, by_position)
    sampled = unet.sample(compiled(edited))
    assert sampled.error_against(unet.sample(edited)) < TOLERANCE < sampled.error_against(unet.sample()) / 30
    assert (sampled.compile["compiled_calls"], sampled.compile["eager_calls"]) == (4, 2)
    assert ran_compiled(unet.sample(compiled(unet.model)))


@pytest.mark.parametrize("scope", ["blocks", "model"])
def test_a_step_cache_costs_no_graphs(wan, graphs, scope):
    cached = EasyCacheNode.execute(wan.model, 0.6, 0.0, 1.0, False)[0]
    sample = functools.partial(wan.sample, steps=6)
    first, second = (sample(compiled(cached, scope=scope)) for _ in range(2))
    assert second.compile["graphs"] == 0 and first.error_against(sample(cached)) < TOLERANCE
    assert ran_compiled(first) if scope == "blocks" else "set `scope` to `blocks`" in first.log


@pytest.mark.parametrize("place", ["a hook", "a global hook", "a class", "a hidden layer"])
def test_other_code_that_counts_its_calls(graphs, monkeypatch, place):
    wan, calls = Fixture("wan", torch.float8_e4m3fn if place == "a hidden layer" else torch.float32), []
    wan.model.set_model_compute_dtype(torch.float32)
    ffn = wan.model.model.diffusion_model.blocks[0].ffn

    def halved_in_turn(out):
        calls.append(None)
        return out * (1 + len(calls) % 2) / 2

    with contextlib.ExitStack() as stack:
        if place == "a hook":
            ffn.register_forward_hook(lambda _, __, out: halved_in_turn(out))
        elif place == "a global hook":
            hook = lambda module, _, out: halved_in_turn(out) if type(module) is torch.nn.GELU else None  # noqa: E731
            stack.enter_context(torch.nn.modules.module.register_module_forward_hook(hook))
        elif place == "a class":
            monkeypatch.setattr(torch.nn.GELU, "forward", lambda _, x: halved_in_turn(torch.nn.functional.gelu(x)))
        else:
            own = ffn[0].forward
            ffn[0].forward = lambda x: halved_in_turn(own(x))
        sampled, count = wan.sample(compiled(wan.model)), len(calls)
        assert sampled.error_against(wan.sample()) < TOLERANCE and len(calls) == 2 * count
    # Traced in every block, it needs a graph for each call.
    assert "keeps changing" in sampled.log if count > 5 else ran_compiled(sampled)
    assert len(graphs) <= 5
    assert "test_compile_state.py is inside the model" in sampled.compile["verdict"]["not_compared"]


def test_a_hook_that_draws_random_numbers_draws_the_same_and_leaves_other_models_alone(graphs):
    wan, other = Fixture("wan"), Fixture("wan")
    attention = wan.model.model.diffusion_model.blocks[0].self_attn
    attention.register_forward_hook(lambda _, __, out: out * (1 + torch.randn_like(out)))
    graphs.backend = lambda graph: lambda *inputs: (torch.rand(int("randn" in graph.code)), graph(*inputs))[1]
    assert wan.sample(compiled(wan.model)).error_against(wan.sample()) < TOLERANCE
    assert ran_compiled(other.sample(compiled(other.model)))


def test_a_graph_from_a_damaged_cache_is_compiled_anew_in_the_next_run(wan, graphs, monkeypatch):
    rebuilt = []
    monkeypatch.setattr(CompileCache, "rebuild_after", lambda cache, error: rebuilt.append(error) or len(rebuilt) == 1)
    graphs.backend = lambda graph: graph.forward if rebuilt else lambda *inputs: 1 / 0
    first, second = (wan.sample(compiled(wan.model)) for _ in range(2))
    assert "was damaged" in first.log and first.error_against(wan.sample()) < TOLERANCE and ran_compiled(second)
