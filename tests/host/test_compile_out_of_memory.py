"""Checking a new graph takes more memory than the block does. A render that fits without the node still finishes."""

import gc
import weakref

import pytest
import torch

from sagepatch.compile_patches import checked_graph, saved_arguments
from sagepatch.compile_patches import graphs as block_graphs
from sagepatch.compile_patches.comparison import tensors_in
from support.host import Fixture, compiled, patched, with_override
from support.planted import Planted, failing_once, noise

MESSAGE = "too little video memory"


def plant_shortage(place, graphs, monkeypatch):
    if place == "compiled call":
        run = failing_once(lambda graph, *inputs: graph(*inputs))
        graphs.backend = lambda graph: lambda *inputs: run(graph, *inputs)
        return
    owner, name = {
        "copying": (block_graphs, "SavedArguments"),
        "eager call": (block_graphs.BlockCall, "eagerly"),
        "comparing": (block_graphs, "mismatch"),
        "copying for a graph": (checked_graph, "_copies"),
        "comparing a graph": (checked_graph, "mismatch"),
    }[place]
    monkeypatch.setattr(owner, name, failing_once(getattr(owner, name)))


@pytest.mark.parametrize("place", ["copying", "compiled call", "eager call", "comparing"])
@pytest.mark.parametrize("name", ["wan", "flux"])  # Flux's blocks add to their inputs in place.
def test_the_run_finishes_and_the_unchecked_graph_never_serves(small, graphs, monkeypatch, name, place):
    fixture = small(name)
    model, expected = compiled(patched(fixture.model, "native")), fixture.sample()
    plant_shortage(place, graphs, monkeypatch)
    short, later = fixture.sample(model), fixture.sample(model)
    assert short.log.count(MESSAGE) == 1 and not short.compile["check_failed"]
    assert later.compile["eager_calls"] == short.compile["eager_calls"] > 1
    assert short.error_against(expected) < 1e-4 and later.error_against(expected) < 1e-4


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
@pytest.mark.parametrize("way", ["blocks", "model", "under another override"])
def test_the_retrys_attention_is_checked_under_its_own_name(wan, graphs, plant, way, error):
    def short_of_memory(*_):
        raise error("CUDA error: out of memory")

    plant(Planted(fault=noise))
    graphs.backend = lambda graph: short_of_memory
    model = patched(wan.model, "planted")
    if way == "under another override":
        model = patched(with_override(wan.model, lambda attention, *a, **k: attention(*a, **k)), "planted")
    expected, short = wan.sample(model), wan.sample(compiled(model, scope="model" if way == "model" else "blocks"))
    assert MESSAGE in short.log and short.error_against(wan.sample()) < 1e-4
    assert short.attention["redone"] == expected.attention["redone"] != []


def test_a_retry_after_finished_attention_adds_no_layers(wan, graphs, plant, monkeypatch):
    plant(Planted(fault=noise))
    plant_shortage("comparing", graphs, monkeypatch)
    model = patched(wan.model, "planted")
    expected, short = wan.sample(model), wan.sample(compiled(model))
    assert MESSAGE in short.log and short.attention["redone"] == expected.attention["redone"] != []


def test_the_copies_and_both_results_are_freed_before_the_retry(wan, graphs, monkeypatch):
    held, alive_at_the_retry = [], []
    save, eagerly = saved_arguments.SavedArguments, block_graphs.BlockCall.eagerly

    def saving(*arguments):
        held.append(weakref.ref(saved := save(*arguments)))
        return saved

    def comparing(*results):
        held.extend(map(weakref.ref, tensors_in(results)))
        raise torch.OutOfMemoryError("CUDA out of memory")

    def watching(call):
        alive_at_the_retry.append(sum(each() is not None for each in held))
        return eagerly(call)

    monkeypatch.setattr(block_graphs, "SavedArguments", saving)
    monkeypatch.setattr(block_graphs, "mismatch", comparing)
    monkeypatch.setattr(block_graphs.BlockCall, "eagerly", watching)
    gc.disable()
    try:
        wan.sample(compiled(wan.model))
    finally:
        gc.enable()
    assert len(held) == 3 and alive_at_the_retry[:2] == [1, 0]


def test_the_retry_holds_no_more_than_any_uncompiled_block(wan, graphs, monkeypatch):
    """Wan's first block has a strided input, which is made dense for the compiler."""
    gelu, held = torch.nn.functional.gelu, []

    def counting(x, **options):
        gc.collect()
        storages = (each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor)
        held.append(sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()))
        return gelu(x, **options)

    def short_of_memory(*_):
        monkeypatch.setattr(torch.nn.functional, "gelu", counting)
        raise torch.OutOfMemoryError("CUDA out of memory")

    graphs.backend = lambda graph: short_of_memory
    wan.sample(compiled(wan.model), steps=1)
    retry, *later = held
    assert retry <= min(later)


@pytest.mark.parametrize("place", ["copying", "copying for a graph", "compiled call", "comparing a graph"])
def test_a_patch_that_counts_its_calls_sees_no_more(graphs, monkeypatch, place):
    flux, calls = Fixture("flux"), []

    @torch.compiler.disable
    def counting(attention, *args, **kwargs):
        calls.append(None)
        return attention(*args, **kwargs)

    model = with_override(flux.model, counting)
    expected, expected_calls = flux.sample(model), len(calls)
    plant_shortage(place, graphs, monkeypatch)
    short = flux.sample(compiled(model))
    assert short.error_against(expected) < 1e-4 and len(calls) == 2 * expected_calls and MESSAGE in short.log


def test_a_patch_that_runs_out_itself_is_not_run_again(wan, graphs):
    attend = failing_once(lambda attention, *args, **kwargs: attention(*args, **kwargs))
    with pytest.raises(torch.OutOfMemoryError):
        wan.sample(compiled(with_override(wan.model, torch.compiler.disable(attend))))
