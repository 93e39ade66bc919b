"""A private name that ComfyUI or torch has moved costs one feature, with a message."""

import re
import sys
from types import SimpleNamespace

import pytest
import torch

from sagepatch.compile_patches import config
from sagepatch.nodes.host.compile_part import CompilePart
from sagepatch.nodes.host.editor import connection, notices
from sagepatch.runtime import torch_private
from support.host import Fixture, compiled, listening, offered_nodes, patched, ran_compiled

KEPT = re.compile("editor|products")  # They hold listeners and register ops.


@pytest.fixture
def without(monkeypatch):
    """Hides a module, and has the pack's nodes imported anew."""

    def hide(module):
        for name in [name for name in sys.modules if name.startswith("sagepatch.nodes.") and not KEPT.search(name)]:
            parent, _, child = name.rpartition(".")
            if not hasattr(sys.modules[name], "__path__"):
                monkeypatch.delattr(sys.modules[parent], child)
                monkeypatch.delitem(sys.modules, name)
        monkeypatch.setitem(sys.modules, module, None)

    return hide


@pytest.mark.parametrize("module", ["comfy_aimdo", "comfy.quant_ops"])
def test_without_a_module_of_comfyuis_every_node_loads_and_works(graphs, without, module):
    flux = Fixture("flux", torch.float8_e4m3fn)
    flux.model.set_model_compute_dtype(torch.float32)
    without(module)
    attention, compile_model, *others = offered_nodes()
    model = compile_model.execute(attention.execute(flux.model, "native")[0])[0]
    sampled = flux.sample(sys.modules["sagepatch.nodes.host.scope"].patched(model, timed=False))
    assert len(others) == 3 and ran_compiled(sampled) and sampled.error_against(flux.sample()) < 1e-4
    assert "Update SagePatch" in sampled.log and module in sampled.log


def test_a_node_that_cannot_be_imported_leaves_the_others(without):
    without("comfy.sd")
    with listening() as records:
        nodes = offered_nodes()
    assert len(nodes) == 3 and "the node SagePatchCompare is off" in records[0].getMessage()


@pytest.mark.parametrize("moved", ["a name", "an essential setting", "another setting"])
def test_without_a_part_of_the_compiler(wan, graphs, monkeypatch, moved):
    if moved == "a name":
        monkeypatch.setitem(torch_private.NAMES, "SkipFrame", "torch._dynamo.exc:moved_away")
    else:
        monkeypatch.setitem(config.ESSENTIAL if "essential" in moved else config.SAFE, (config.DYNAMO, "moved_away"), 1)
    sampled = wan.sample(compiled(patched(wan.model, "native")))
    assert sampled.error_against(wan.sample()) < 1e-4 and sampled.attention["calls"] == {"native": 12}
    assert sampled.log.count("moved_away") == 1 and ran_compiled(sampled) == (moved == "another setting")


def test_without_the_list_of_earlier_graphs_an_fp16_model_is_still_compiled(small, graphs, monkeypatch):
    monkeypatch.setitem(torch_private.NAMES, "cache_entries", "torch._dynamo.eval_frame:moved_away")
    half = small("wan", torch.float16)
    sampled = half.sample(compiled(half.model))
    assert ran_compiled(sampled) and sampled.log.count("moved_away") == 1


def test_a_server_whose_queue_has_changed_loses_only_the_status(wan, monkeypatch):
    server = SimpleNamespace(client_id="editor", prompt_queue=SimpleNamespace(currently_running={0: object()}))
    monkeypatch.setattr(notices, "listeners", [connection._Sender(server).send])
    with listening() as records:
        assert wan.sample(patched(wan.model, "native")).attention["calls"] == {"native": 12}
    assert any("the status on the nodes is off" in each.getMessage() for each in records) and not notices.listeners


def test_a_compile_part_that_cannot_be_set_up_leaves_attention_at_work(wan, graphs, monkeypatch):
    monkeypatch.setattr(CompilePart, "manages", lambda _, layer: layer.moved_away)
    sampled = wan.sample(compiled(patched(wan.model, "native")))
    assert sampled.attention["calls"] == {"native": 12} and "moved" in sampled.attention["verdict"]
    assert sampled.log.count("Compile Model is off") == 1 and not sampled.compile["compiled_calls"]
