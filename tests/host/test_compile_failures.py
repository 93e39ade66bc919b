"""Whatever goes wrong in compiling, the render finishes right and the user reads one plain message."""

import copy
import errno
import functools
import os
from unittest.mock import Mock

import comfy.model_management
import pytest
import torch
import torch._inductor.graph

from sagepatch.compile_patches import compiler, config
from sagepatch.nodes.compile_model import SagePatchCompile
from sagepatch.nodes.host.editor import notices
from support.host import Fixture, compiled, ran_compiled, with_override


def assert_fell_back(fixture, model, words):
    sampled = fixture.sample(model)
    assert sampled.error_against(fixture.sample()) < 1e-5 and not sampled.compile["repeated_model_calls"]
    assert sampled.compile["eager_calls"] == 6 and sampled.log.count("runs uncompiled") == 1 and words in sampled.log
    assert "runs uncompiled" not in fixture.sample(model).log


@pytest.mark.parametrize(("factor", "words"), [(1.05, "is 5% off"), (torch.nan, "holds NaN")])
def test_a_miscompiled_block(wan, graphs, factor, words):
    graphs.backend = lambda graph: lambda *inputs: [x * factor for x in graph(*inputs)]
    assert_fell_back(wan, compiled(wan.model), words)


def test_a_miscompiled_block_that_writes_to_its_inputs(flux, graphs):
    graphs.backend = lambda graph: lambda *inputs: [x.mul_(2) for x in graph(*inputs)]
    sampled = flux.sample(compiled(flux.model))
    assert sampled.error_against(flux.sample()) < 1e-5 and sampled.compile["compiled_calls"] == 0


def test_a_miscompiled_graph_that_appears_in_mid_run(wan, graphs):
    graphs.backend = lambda graph: graph if len(graphs) == 1 else lambda *inputs: [x * 1.5 for x in graph(*inputs)]
    with wan.model.model.diffusion_model.blocks[1].self_attn.register_forward_hook(lambda _, __, out: out * 3):
        sampled = wan.sample(compiled(wan.model))
        assert sampled.error_against(wan.sample()) < 1e-4
    assert sampled.compile["compiled_calls"] == 1 and "is 50% off" in sampled.log


def test_a_graph_that_the_compiler_has_traced_again_counts_once(wan, graphs):
    def backend(graph):
        if len(graphs) == 1:
            raise torch._dynamo.exc.TensorifyScalarRestartAnalysis
        return graph.forward

    graphs.backend = backend
    sampled = wan.sample(compiled(wan.model))
    assert ran_compiled(sampled) and (len(graphs), sampled.compile["graphs"]) == (2, 1)


def test_a_compiler_error(wan, graphs):
    graphs.backend = lambda graph: 1 / 0
    assert_fell_back(wan, compiled(wan.model), "the compiler failed (ZeroDivisionError")


@pytest.mark.skipif(torch.cuda.is_available(), reason="only CPU code needs a C++ compiler")
def test_a_missing_compiler(wan, graphs, monkeypatch):
    monkeypatch.undo()  # Real Inductor.
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}):
        assert_fell_back(wan, compiled(wan.model), "no C++ compiler was found")


def test_a_graph_break_under_fullgraph(wan, graphs):
    broken = with_override(
        wan.model, torch.compiler.disable(lambda attention, *args, **kwargs: attention(*args, **kwargs))
    )
    assert_fell_back(wan, compiled(broken, fullgraph=True), "turn `fullgraph` off")
    sampled = wan.sample(compiled(broken))
    assert ran_compiled(sampled) and sampled.error_against(wan.sample()) < 1e-4


def flux_whose_second_block_changes_after_a_graph_break(change):
    """By then the block has added to its input."""
    flux = Fixture("flux")
    blocks = flux.model.model.diffusion_model.double_blocks
    for block in blocks:
        block.txt_attn.proj.register_forward_hook(torch.compiler.disable(lambda _, __, out: out))
    blocks[1].txt_mlp.register_forward_hook(lambda _, __, out: change(out))
    return flux


def assert_finished_in_place(fixture, words):
    sampled = fixture.sample(compiled(fixture.model))
    assert sampled.error_against(fixture.sample()) < 1e-4
    assert sampled.log.count("runs uncompiled") == 1 and words in sampled.log and sampled.compile["compiled_calls"]


def test_a_compiler_error_in_mid_block_adds_nothing_twice(graphs):
    graphs.backend = lambda graph: 1 / 0 if "1.5" in graph.code else graph.forward
    flux = flux_whose_second_block_changes_after_a_graph_break(lambda out: out * 1.5)
    assert_finished_in_place(flux, "the compiler failed (ZeroDivisionError")


def test_the_models_own_error_is_not_blamed_on_the_compiler(wan, graphs):
    with pytest.raises(RuntimeError, match="size"):
        wan.sample(compiled(with_override(wan.model, lambda attention, q, *args, **kwargs: q[:, :5])))
    assert ran_compiled(wan.sample(compiled(wan.model)))


def test_cancel_is_honoured_between_graphs_and_everything_is_restored(flux, graphs):
    cancel = comfy.model_management.interrupt_current_processing
    single = flux.model.model.diffusion_model.single_blocks[0]
    with (
        single.register_forward_pre_hook(lambda *_: cancel()),
        pytest.raises(comfy.model_management.InterruptProcessingException),
    ):
        flux.sample(compiled(flux.model))
    assert len(graphs) == 1 and not torch._inductor.config.emulate_precision_casts
    assert not any("forward" in vars(module) for module in flux.model.model.modules())
    sampled = flux.sample(compiled(flux.model))
    assert ran_compiled(sampled) and "compiling 2 of 2, SingleStreamBlock (first use)" in sampled.log


def test_progress_shows_before_tracing_and_cancel_is_honoured_in_the_middle_of_inductor(wan, graphs, monkeypatch):
    monkeypatch.undo()  # Real Inductor.
    traced, cancel = [], comfy.model_management.interrupt_current_processing
    compiler_of = torch._dynamo.lookup_backend

    def cancelling(name):
        cancel(name == "inductor")
        return compiler_of(name)

    monkeypatch.setattr(notices, "progress", lambda text: traced.append(text))
    monkeypatch.setattr(torch._dynamo, "lookup_backend", cancelling)
    monkeypatch.setattr(torch._inductor.graph.GraphLowering, "run", lambda *_: traced.append("lowered"))
    note = torch.compiler.assume_constant_result(lambda *_: traced.append("traced"))
    with (
        wan.model.model.diffusion_model.blocks[0].norm1.register_forward_hook(lambda *_: note()),
        torch._inductor.config.patch(fx_graph_cache=False),
        pytest.raises(comfy.model_management.InterruptProcessingException),
    ):
        wan.sample(compiled(wan.model))
    assert traced == ["compiling 1 of 1, WanAttentionBlock (first use).", "traced"]


@pytest.mark.parametrize("mode", config.MODES)
def test_every_mode_keeps_the_safe_options(wan, graphs, mode):
    inductor, seen = torch._inductor.config, []
    graphs.backend = lambda graph: (
        seen.append((inductor.emulate_precision_casts, inductor.max_autotune)) or graph.forward
    )
    assert ran_compiled(wan.sample(compiled(wan.model, mode=mode)))
    assert seen == [(True, mode != "default")] and not inductor.emulate_precision_casts and not inductor.max_autotune


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_torchs_modes_with_cuda_graphs_carry_over(wan, graphs, mode):
    assert SagePatchCompile.validate_inputs(mode=mode) is True
    assert ran_compiled(wan.sample(compiled(wan.model, mode=mode)))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_cache_that_is_full_or_read_only_is_named_and_torch_is_not_blamed(wan, graphs, code):
    graphs.backend = Mock(side_effect=OSError(code, os.strerror(code)))
    assert_fell_back(wan, model := compiled(wan.model), "is full or cannot be written to")
    assert "torch may" not in str(wan.sample(model).compile["fallbacks"])


def test_the_recompile_limit_holds_for_that_model_alone(wan, graphs, monkeypatch):
    monkeypatch.setattr(compiler, "MOST_COMPILES", 1)
    model, other = compiled(wan.model, shapes="static"), Fixture("wan")
    assert ran_compiled(wan.sample(model, text=(30, 64)))
    assert_fell_back(wan, model, "limit of recompiles; set `shapes` to `auto`")
    assert ran_compiled(other.sample(compiled(other.model, shapes="static"))) and len(graphs) == 2


def test_a_failure_to_compile_is_remembered_for_that_model_with_those_patches(wan, graphs):
    graphs.backend, other = lambda graph: 1 / 0, Fixture("wan")
    assert not ran_compiled(wan.sample(compiled(wan.model)))
    graphs.backend = lambda graph: graph.forward
    assert not ran_compiled(wan.sample(compiled(wan.model))) and len(graphs) == 1
    assert ran_compiled(other.sample(compiled(other.model))) and len(graphs) == 2
    assert ran_compiled(wan.sample(compiled(with_override(wan.model, lambda run, *a, **k: run(*a, **k)))))


def test_what_a_check_finds_lasts_for_one_run(wan, graphs):
    factor = 2
    graphs.backend = lambda graph: lambda *inputs: [x * factor for x in graph(*inputs)]
    assert wan.sample(compiled(wan.model)).compile["check_failed"]
    factor = 1
    assert ran_compiled(wan.sample(compiled(wan.model))) and len(graphs) == 1


def untraceable_branch(out):
    return torch.cond(out.sum() > 0, torch.compiler.disable(torch.neg), torch.neg, (out,))


@pytest.mark.parametrize("failing", [lambda out: out + out[..., :3], untraceable_branch], ids=["a shape", "a branch"])
def test_a_tracing_error_in_mid_block_costs_one_model_call_once(graphs, failing):
    flux = flux_whose_second_block_changes_after_a_graph_break(
        lambda out: failing(out) if torch.compiler.is_compiling() else out
    )
    first, second = (flux.sample(compiled(flux.model)) for _ in range(2))
    assert max(run.error_against(flux.sample()) for run in (first, second)) < 1e-4
    assert first.compile["repeated_model_calls"] == 1 and "made again without it" in first.log
    assert not second.compile["repeated_model_calls"] and list(second.compile["fallbacks"]) == ["DoubleStreamBlock"]


def test_a_graph_whose_check_was_cancelled_is_checked_in_the_next_run(wan, graphs):
    cancelled = [comfy.model_management.InterruptProcessingException()]

    def wrong(graph, *inputs):
        if cancelled:
            raise cancelled.pop()
        return [x * 1.05 for x in graph(*inputs)]

    graphs.backend = lambda graph: lambda *inputs: wrong(graph, *inputs)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        wan.sample(compiled(wan.model))
    assert_fell_back(wan, compiled(wan.model), "is 5% off")


@pytest.mark.parametrize("wrong", ["before", "after"])
def test_a_miscompiled_graph_around_opaque_layers(graphs, wrong):
    def backend(graph):
        broken = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        layer = [node for node in broken.graph.nodes if "opaque_layer" in str(node.target)][-1]
        node = layer.args[0] if wrong == "before" else layer
        with broken.graph.inserting_after(node):
            broken.graph.call_method("neg_", (node,))
        broken.recompile()
        return broken.forward

    wan, graphs.backend = Fixture("wan", torch.float8_e4m3fn), backend
    wan.model.set_model_compute_dtype(torch.float32)
    for block in wan.model.model.diffusion_model.blocks:
        block.ffn[2].forward = functools.partial(block.ffn[2].forward)
    assert_fell_back(wan, compiled(wan.model), "% off")
