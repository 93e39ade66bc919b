"""Whatever goes wrong in compiling, the render finishes right and the user reads one plain message."""

import comfy.model_management
import pytest
import torch

from sagepatch.attention import BadInputError
from sagepatch.compile_patches import config
from sagepatch.compile_patches import graphs as block_graphs
from sagepatch.nodes.compile_model import SagePatchCompile
from support.host import Fixture, compiled, ran_compiled, with_override


def assert_fell_back(fixture, model, words, expected=None):
    sampled = fixture.sample(model)
    assert torch.equal(sampled.latent, (expected or fixture.sample()).latent)
    assert sampled.compile["eager_calls"] == 6 and sampled.log.count("runs uncompiled") == 1 and words in sampled.log
    assert "runs uncompiled" not in fixture.sample(model).log


@pytest.mark.parametrize(("factor", "words"), [(1.05, "is 5% off"), (torch.nan, "holds NaN")])
def test_a_miscompiled_block(wan, graphs, factor, words):
    graphs.backend = lambda graph: lambda *inputs: [x * factor for x in graph(*inputs)]
    assert_fell_back(wan, compiled(wan.model), words)


def test_a_miscompiled_block_that_writes_to_its_inputs(flux, graphs):
    graphs.backend = lambda graph: lambda *inputs: [x.mul_(2) for x in graph(*inputs)]
    sampled = flux.sample(compiled(flux.model))
    assert torch.equal(sampled.latent, flux.sample().latent) and sampled.compile["compiled_calls"] == 0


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


def test_the_recompile_limit(wan, graphs, monkeypatch):
    monkeypatch.setitem(config.SAFE, (config.DYNAMO, "recompile_limit"), 1)
    model = compiled(wan.model, shapes="static")
    assert ran_compiled(wan.sample(model, text=(30, 64)))
    assert_fell_back(wan, model, "limit of recompiles; set `shapes` to `auto`")


def flux_whose_second_block_changes_after_a_graph_break(change):
    """By then the block has added to its input, and only a run's first call saves that."""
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


def test_a_tracing_error_in_mid_block_adds_nothing_twice(graphs):
    flux = flux_whose_second_block_changes_after_a_graph_break(
        lambda out: out + out[..., :3] if torch.compiler.is_compiling() else out
    )
    assert_finished_in_place(flux, "the compiler failed (")


def test_the_recompile_limit_in_mid_block_adds_nothing_twice(graphs, monkeypatch):
    monkeypatch.setitem(config.SAFE, (config.DYNAMO, "recompile_limit"), 1)
    flux = flux_whose_second_block_changes_after_a_graph_break(lambda out: out * 1.5)
    assert_finished_in_place(flux, "limit of recompiles")
    # Dynamo's own way to go on at its limit would stop it from compiling that code for any model.
    monkeypatch.setitem(config.SAFE, (config.DYNAMO, "recompile_limit"), 32)
    other = flux_whose_second_block_changes_after_a_graph_break(lambda out: out * 2.5)
    assert ran_compiled(other.sample(compiled(other.model, shapes="static"))) and any("2.5" in g.code for g in graphs)


def test_an_error_that_dynamo_will_not_pass_over_stops_one_render(graphs):
    flux = flux_whose_second_block_changes_after_a_graph_break(
        lambda out: (
            torch.cond(out.sum() > 0, torch.compiler.disable(torch.neg), torch.neg, (out,))
            if torch.compiler.is_compiling()
            else out
        )
    )
    with pytest.raises(RuntimeError, match="Queue the prompt again"):
        flux.sample(compiled(flux.model))
    sampled = flux.sample(compiled(flux.model))
    assert sampled.error_against(flux.sample()) < 1e-4 and "runs uncompiled" in sampled.log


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


def leave_wrong_graphs_unchecked(fixture, model, graphs, monkeypatch):
    def cancel(_):
        raise comfy.model_management.InterruptProcessingException

    graphs.backend = lambda graph: lambda *inputs: [x * 1.5 if torch.is_tensor(x) else x for x in graph(*inputs)]
    with monkeypatch.context() as patch, pytest.raises(comfy.model_management.InterruptProcessingException):
        patch.setattr(block_graphs.BlockCall, "eagerly", cancel)
        fixture.sample(model)
    graphs.backend = lambda graph: graph


def wan_with_a_graph_break():
    wan = Fixture("wan")
    for block in wan.model.model.diffusion_model.blocks:
        block.norm1.register_forward_hook(torch.compiler.disable(lambda _, __, out: out))
    return wan


def test_a_graph_whose_check_was_cancelled_is_not_vouched_for_by_another(wan, graphs, monkeypatch):
    model = compiled(wan.model, shapes="static")
    leave_wrong_graphs_unchecked(wan, model, graphs, monkeypatch)
    assert ran_compiled(wan.sample(model, text=(30, wan.architecture.text[1])))
    sampled = wan.sample(model)
    assert sampled.error_against(wan.sample()) < 1e-4 and sampled.compile["check_failed"]


def test_an_unchecked_graph_never_serves_in_the_middle_of_a_run(wan, graphs, monkeypatch):
    def with_a_prompt_cut_to(tokens):
        def cutting(arguments, block):
            return block["original_block"]({**arguments, "txt": arguments["txt"][:, :tokens]})

        model = wan.model.clone()
        model.set_model_patch_replace(cutting, "dit", "double_block", 1)
        return model

    assert ran_compiled(wan.sample(compiled(with_a_prompt_cut_to(None), shapes="static")))
    model = compiled(with_a_prompt_cut_to(7), shapes="static")
    leave_wrong_graphs_unchecked(wan, model, graphs, monkeypatch)
    sampled = wan.sample(model)
    assert sampled.error_against(wan.sample(with_a_prompt_cut_to(7))) < 1e-4 and sampled.compile["check_failed"]


def test_an_unchecked_graph_never_serves_under_another_override_that_shares_it(graphs, monkeypatch):
    wan = wan_with_a_graph_break()
    leave_wrong_graphs_unchecked(wan, compiled(wan.model), graphs, monkeypatch)
    edited = with_override(wan.model, lambda attention, *a, **k: attention(*a, **k))
    sampled = wan.sample(compiled(edited))
    assert sampled.error_against(wan.sample(edited)) < 1e-4 and sampled.compile["check_failed"]


def test_a_graph_that_never_runs_again_costs_later_runs_no_copies(graphs, monkeypatch):
    wan, saves, save = wan_with_a_graph_break(), [], block_graphs.SavedArguments
    with wan.model.model.diffusion_model.blocks[-1].norm2.register_forward_hook(lambda _, __, out: out * 1.01):
        wan.sample(compiled(wan.model), steps=1)
    monkeypatch.setattr(block_graphs, "SavedArguments", lambda *arguments: saves.append(None) or save(*arguments))
    assert ran_compiled(wan.sample(compiled(wan.model))) and len(saves) == 1


@pytest.mark.parametrize("mode", config.MODES)
def test_every_mode_keeps_the_safe_options(wan, graphs, mode):
    inductor, seen = torch._inductor.config, []
    graphs.backend = lambda graph: (
        seen.append((inductor.emulate_precision_casts, inductor.max_autotune)) or graph.forward
    )
    assert ran_compiled(wan.sample(compiled(wan.model, mode=mode)))
    assert seen == [(True, mode != "default")] and not inductor.emulate_precision_casts and not inductor.max_autotune


@pytest.mark.parametrize("mode", config.CUDA_GRAPH_MODES)
def test_modes_with_cuda_graphs_are_refused_with_the_reason(wan, mode):
    assert "allocator" in SagePatchCompile.validate_inputs(mode=mode)
    with pytest.raises(BadInputError, match="needs CUDA graphs"):
        compiled(wan.model, mode=mode)
