"""A render that fits without our nodes finishes with them."""

import gc

import pytest
import torch

from sagepatch.compile_patches import checked_graph
from sagepatch.runtime import supervisor
from support.host import Fixture, compiled, patched, ran_compiled, with_override
from support.planted import Planted, failing_once, noise

MESSAGE = "too little video memory"


def plant_shortage(place, graphs, monkeypatch):
    if place == "distance":
        monkeypatch.setattr(checked_graph, "distance", failing_once(checked_graph.distance))
    elif place == "compiling":
        graphs.backend = failing_once(lambda graph: graph.forward)
    else:
        run = failing_once(lambda graph, *inputs: graph(*inputs))
        graphs.backend = lambda graph: lambda *inputs: run(graph, *inputs)


@pytest.mark.parametrize("place", ["compiling", "the graph's check", "distance"])
def test_a_shortage_in_one_off_work_runs_no_patch_twice_and_costs_one_run(graphs, monkeypatch, place):
    flux, calls = Fixture("flux"), []  # Its blocks add to their inputs in place.

    @torch.compiler.disable
    def counting(attention, *args, **kwargs):
        calls.append(None)
        return attention(*args, **kwargs)

    model = with_override(flux.model, counting)
    expected, expected_calls = flux.sample(model), len(calls)
    plant_shortage(place, graphs, monkeypatch)
    short = flux.sample(compiled(model))
    assert short.error_against(expected) < 1e-4 and len(calls) == 2 * expected_calls and MESSAGE in short.log
    assert not short.compile["check_failed"] and ran_compiled(flux.sample(compiled(model)))


def test_attention_is_still_checked_under_its_own_name(wan, graphs, plant, monkeypatch):
    plant(Planted(fault=noise))
    plant_shortage("distance", graphs, monkeypatch)
    model = patched(wan.model, "planted")
    expected, short = wan.sample(model), wan.sample(compiled(model))
    assert MESSAGE in short.log and short.attention["redone"] == expected.attention["redone"] != []


def test_no_room_for_the_copies_of_a_model_calls_inputs(wan, monkeypatch):
    monkeypatch.setattr(supervisor.ModelCall, "saved", failing_once(supervisor.ModelCall.saved))
    sampled = wan.sample(patched(wan.model, "native"))
    assert torch.equal(sampled.latent, wan.sample().latent) and "ran out of memory" in sampled.log


def live_bytes():
    """Without vectors, such as the random state that is kept in the CPU's memory."""
    storages = (each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor and each.ndim > 1)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("nodes", [compiled, lambda model: compiled(patched(model, "native"))], ids=["compile", "both"])
def test_under_another_override_with_not_one_byte_to_spare(graphs, nodes):
    """The card is pretended: the override counts the bytes of all live tensors."""
    wan, seen, limit = Fixture("wan"), [], float("inf")

    @torch.compiler.disable
    def counting(attention, *args, **kwargs):
        seen.append(live_bytes())
        if seen[-1] > limit:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return attention(*args, **kwargs)

    model = with_override(wan.model, counting)
    wan.sample(nodes(model), steps=1)
    expected = wan.sample(model, steps=1)
    gc.collect()
    seen.clear()
    wan.sample(model, steps=1)
    limit = max(seen)
    sampled = wan.sample(nodes(model), steps=1)
    assert torch.equal(sampled.latent, expected.latent) and "ran out of memory" in sampled.log


def test_a_shortage_that_stock_has_too_reaches_the_user(wan, graphs):
    def short(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(torch.OutOfMemoryError):
        wan.sample(compiled(with_override(wan.model, torch.compiler.disable(short))))
