"""The diffusers backend in one process, and what it says when diffusers has changed."""

import importlib.metadata
import sys

import pytest
import torch
from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn

from engines.small_flux import CALLS, TOLERANCE, distance, predict, small_flux
from sagepatch.attention import BackendUnavailableError, BadInputError, recording
from sagepatch.attention.backends import BACKENDS
from sagepatch.attention.engines.diffusers import DIFFUSERS, register
from sagepatch.attention.engines.sampling import sampling
from sagepatch.attention.engines.versions import EngineError
from sagepatch.attention.kernels.reference import reference_attention, worst_head_error
from support.planted import Planted, noise
from support.tensors import DEVICE, bound, qkv

on_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="the small Flux runs our kernel in the interpreter")


@on_cpu
def test_flux_matches_stock_and_can_go_back(monkeypatch):
    model = small_flux()
    stock = predict(model)
    model.set_attention_backend(register("triton_int8", "high"))
    with sampling(model) as report:
        assert distance(predict(model), stock) < TOLERANCE
    assert report.calls_by_backend() == {"triton_int8": CALLS}

    monkeypatch.setitem(BACKENDS, "zeroed", Planted("zeroed", lambda out, *_: out * 0))
    model.set_attention_backend(register("zeroed"))
    with recording(checks=False):
        assert distance(predict(model), stock) > 3 * TOLERANCE
    model.reset_attention_backend()
    assert torch.equal(predict(model), stock)


@on_cpu
def test_a_full_graph_is_compiled_once():
    model, graphs = small_flux(), []
    stock = [predict(model, seed) for seed in range(2)]
    model.set_attention_backend(register("triton_int8"))
    model.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    for seed in range(2):
        with sampling(model) as report:
            assert distance(predict(model, seed), stock[seed]) < TOLERANCE
        assert report.calls_by_backend() == {"triton_int8": CALLS}
    assert len(graphs) == 1 and graphs[0].code.count("sagepatch.attention") == CALLS


def test_a_layer_is_remembered_from_step_to_step(plant):
    model, faulty = small_flux(), plant(Planted("noisy", noise))
    stock = predict(model)
    model.set_attention_backend(register(faulty.name))
    with sampling(model) as report:
        assert all(distance(predict(model), stock) < TOLERANCE for _ in range(3))
    assert len(faulty.handed) == CALLS and report.calls_by_backend() == {"native": 3 * CALLS}
    assert not model._forward_pre_hooks
    assert distance(predict(model), stock) < TOLERANCE  # Outside a run it is tried, and caught, every time.
    assert len(faulty.handed) == 2 * CALLS


def test_each_setting_has_a_name_and_the_context_manager_takes_it():
    assert register() == register("auto", "balanced") == "sagepatch" != register(precision="exact")
    with attention_backend(register()), recording() as report:
        dispatch_attention_fn(*qkv())
    assert report.calls


def test_no_argument_is_dropped():
    q, k, v = qkv(heads=4, kv_heads=2, batch=2)
    padding = (torch.rand(2, k.shape[1]) > 0.3).to(DEVICE).index_fill(1, torch.tensor(0, device=DEVICE), True)
    out, lse = dispatch_attention_fn(
        q, k, v, padding, is_causal=True, scale=0.3, enable_gqa=True, attention_kwargs={"return_lse": True},
        backend=register("native"),
    )  # fmt: skip
    exact, exact_lse = reference_attention(q, k, v, padding[:, None, None], 0.3, causal=True)
    assert worst_head_error(out, exact) < bound("native")
    assert torch.allclose(lse.double(), exact_lse.transpose(1, 2), atol=1e-3)


def test_autocast_evens_out_the_dtypes_as_for_sdpa():
    q, k, v = qkv()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out, stock = (dispatch_attention_fn(q.float(), k.float(), v, backend=b) for b in (register("native"), "native"))
    assert out.dtype == stock.dtype and worst_head_error(out, stock) < bound("native")


@pytest.mark.parametrize(
    ("options", "cure"),
    [({"dropout_p": 0.1}, r"eval\(\)"), ({"attention_kwargs": {"window_size": (4, 4)}}, "another backend")],
)
def test_what_we_lack_is_refused(options, cure):
    with pytest.raises(BadInputError, match=cure):
        dispatch_attention_fn(*qkv(), backend=register(), **options)


def test_bad_settings_are_refused():
    for settings in ({"backend": "sage4"}, {"precision": "low"}):
        with pytest.raises(BadInputError, match="Use one of"):
            register(**settings)
    with pytest.raises(BackendUnavailableError, match="Set backend to `auto`"):
        dispatch_attention_fn(*(x.cpu() for x in qkv()), backend=register("flash3"))


@pytest.mark.parametrize("replacement", [None, lambda q, k, v: None], ids=["gone", "other arguments"])
def test_a_moved_private_api_is_named(monkeypatch, replacement):
    monkeypatch.setattr(attention_dispatch, "_templated_context_parallel_attention", replacement)
    if replacement is None:
        monkeypatch.delattr(attention_dispatch, "_templated_context_parallel_attention")
    with pytest.raises(EngineError, match=rf"diffusers 0\.\d+.*_templated_context.*diffusers=={DIFFUSERS.tested[0]}"):
        register()


def test_only_an_untested_version_is_warned_of_and_once(monkeypatch, caplog):
    register()
    assert importlib.metadata.version("diffusers") in DIFFUSERS.tested and not caplog.text
    monkeypatch.setattr(importlib.metadata, "version", lambda package: "0.99.0")
    assert register() == register() and caplog.text.count("this is diffusers 0.99.0") == 1


def test_a_missing_diffusers_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "diffusers"]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(EngineError, match="Run `pip install diffusers`"):
        register()
