"""From 0.33 on ComfyUI can hand an override its inputs to free. With 0.30 that hand-over is a stand-in."""

import functools
import gc

import comfy.ldm.wan.model
import comfy.ops
import pytest
import torch
from comfy.ldm.modules import attention as host
from comfy.patcher_extension import WrappersMP
from torch.multiprocessing.reductions import StorageWeakRef

from sagepatch.attention.call import Call
from sagepatch.attention.kernels import launch
from sagepatch.attention.run import ModelCall, Run
from sagepatch.nodes.host.hook import OVERRIDE, WITHOUT_OTHERS
from support import planted as faults
from support.host import compiled, patched, ran_compiled, with_override
from support.planted import is_trial
from support.tensors import DEVICE, OWN, qkv

HOST_HANDS_OVER = hasattr(host, "AttentionTensorContainer")
TOLERANCE = 0.004


class StandInContainer:
    def __init__(self, tensor):
        self.tensor = tensor

    def take(self):
        tensor, self.tensor = self.tensor, None
        return tensor


Container = host.AttentionTensorContainer if HOST_HANDS_OVER else StandInContainer


def hand_over(q, k, v, *args, **kwargs):
    if HOST_HANDS_OVER:
        return host.optimized_attention(q, k, v, *args, **kwargs)
    if hasattr(override := kwargs["transformer_options"].get(OVERRIDE), "container_function"):
        return override.container_function(q, k, v, *args, _inside_attn_wrapper=True, **kwargs)
    return host.optimized_attention(q.take(), k.take(), v.take(), *args, **kwargs)


@pytest.fixture
def long_calls(monkeypatch):
    monkeypatch.setattr(launch, "PACKED_BYTES_PER_GROUP", 2**15)


@pytest.fixture
def frees(monkeypatch):
    """For each call of our kernels: was it told to free its inputs?"""
    told, kernel = [], launch.quantised_attention
    monkeypatch.setattr(launch, "quantised_attention", lambda *a: told.append(a[0].frees_inputs) or kernel(*a))
    return told


@pytest.fixture
def freed(monkeypatch, long_calls):
    """Wan hands over copies. For each call: were those of K and V gone when its output was last allocated?"""
    seen, memory, empty_result = [], [], Call.empty_result

    def attention(*tensors, **kwargs):
        containers = [Container(x.clone()) for x in tensors]
        if not torch.compiler.is_compiling():
            memory[:] = [StorageWeakRef(each.tensor.untyped_storage()) for each in containers[1:]]
            seen.append(False)
        return hand_over(*containers, **kwargs)

    def spy(call):
        if memory:
            if launch.TRITON < (3, 4):  # Its interpreter keeps a kernel's arguments in a reference cycle.
                gc.collect()
            seen[-1] = all(each.expired() for each in memory)
        return empty_result(call)

    monkeypatch.setattr(comfy.ldm.wan.model, "optimized_attention", attention)
    monkeypatch.setattr(Call, "empty_result", spy)
    return seen


@pytest.mark.parametrize("backend", OWN)
def test_they_are_freed_before_the_output_is_allocated_with_the_same_bits(wan, request, backend):
    model = patched(wan.model, backend)
    kept = wan.sample(model, steps=1)
    freed = request.getfixturevalue("freed")
    sampled = wan.sample(model, steps=1)
    assert freed and all(freed) and torch.equal(sampled.latent, kept.latent)
    for figure in ("calls", "checked_calls", "worst_error", "repeated_model_calls"):
        assert sampled.attention[figure] == pytest.approx(kept.attention[figure], rel=1e-3)


@pytest.mark.parametrize("fault", [faults.noise, faults.nan, faults.raising, faults.out_of_memory])
def test_a_call_that_fails_without_its_inputs_is_redone_by_repeating_the_model_call(wan, freed, monkeypatch, fault):
    kernel = launch.quantised_attention

    def faulty(call, fp8, tiles):
        out, lse = kernel(call, fp8, tiles)
        is_hit = call.queries == call.keys and not is_trial(call) and run_started
        return fault(out, call, 0) if is_hit else out, lse

    model, run_started = patched(wan.model), False
    wan.sample(model, steps=1)
    run_started = True
    monkeypatch.setattr(launch, "quantised_attention", faulty)
    freed.clear()
    sampled = wan.sample(model)
    assert freed[0] and sampled.attention["repeated_model_calls"] == 1
    assert {redo["backend"] for redo in sampled.attention["redone"]} == {"triton_int8"}
    wan.assert_matches_stock(sampled, TOLERANCE)


def test_a_fault_is_acted_on_though_the_repeat_would_not_meet_it(wan, freed, monkeypatch):
    kernel = launch.quantised_attention

    def faulty(call, fp8, tiles):
        out, lse = kernel(call, fp8, tiles)
        return faults.noise(out, call, 0) if len(freed) == 1 and call.frees_inputs else out, lse

    monkeypatch.setattr(launch, "quantised_attention", faulty)
    (redo,) = wan.sample(patched(wan.model, "triton_fp8"), steps=1).attention["redone"]
    assert redo["layers"] == ["block 0, call 1"] and "off" in redo["fault"]


def test_a_fault_in_a_part_of_the_model_that_another_nodes_wrapper_runs_first(wan, freed, monkeypatch):
    def wrapper(executor, x, *args, **kwargs):
        return executor.original(x, *args, **kwargs) + executor(x / 2, *args, **kwargs)

    def faulty(call, fp8, tiles):
        out, lse = kernel(call, fp8, tiles)
        return faults.out_of_memory(out, call, 0) if len(freed) == 1 and call.frees_inputs else out, lse

    model, kernel = wan.model.clone(), launch.quantised_attention
    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "twice", wrapper)
    monkeypatch.setattr(launch, "quantised_attention", faulty)
    sampled = wan.sample(patched(model), steps=1)
    assert sampled.attention["redone"] and sampled.error_against(wan.sample(model, steps=1)) < TOLERANCE


@pytest.mark.parametrize("case", ["short", "another override", "HND", "no repeat", "a block patch", "a new method"])
def test_they_are_kept_where_freeing_is_useless_or_unsafe(wan, freed, monkeypatch, case):
    model, calls = wan.model, []
    if case == "short":
        monkeypatch.setattr(launch, "PACKED_BYTES_PER_GROUP", 2**28)
    elif case == "another override":
        model = with_override(model, lambda attention, *args, **kwargs: calls.append(1) or attention(*args, **kwargs))
    elif case == "no repeat":
        model = model.clone()
        model.model_options["transformer_options"]["ar_state"] = None
    elif case == "a block patch":
        model = model.clone()
        model.set_model_patch_replace(lambda inputs, extra: extra["original_block"](inputs), "dit", "double_block", 0)
    elif case == "a new method":
        inner = model.model.diffusion_model
        monkeypatch.setitem(vars(inner), "forward_orig", functools.partial(inner.forward_orig))
    sampled = wan.sample(patched(model, layout="HND" if case == "HND" else "auto"), steps=1)
    assert freed and not any(freed) and len(calls) == len(freed) * (case == "another override")
    wan.assert_matches_stock(sampled, TOLERANCE, steps=1)


def test_a_compiled_block_takes_them_without_a_graph_break(wan, long_calls, graphs, monkeypatch):
    def attention(q, k, v, **kwargs):
        return hand_over(Container(q), Container(k), Container(v), **kwargs)

    monkeypatch.setattr(comfy.ldm.wan.model, "optimized_attention", attention)
    sampled = wan.sample(compiled(patched(wan.model), fullgraph=True), steps=1)
    assert ran_compiled(sampled) and len(graphs) == 1 and list(sampled.attention["calls"]) == ["triton_int8"]
    wan.assert_matches_stock(sampled, TOLERANCE, steps=1)


def test_training_gets_its_gradients():
    tensors = [torch.randn(1, 2, 20, 32, device=DEVICE, requires_grad=True) for _ in range(3)]
    options = {"skip_reshape": True, "transformer_options": {OVERRIDE: WITHOUT_OTHERS}}
    ours = hand_over(*map(Container, tensors), 2, **options)
    theirs = host.optimized_attention(*tensors, 2, skip_reshape=True)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), tensors) for out in (ours, theirs)))


def in_a_model_call(model, compute):
    request = model.model_options["transformer_options"][OVERRIDE].request
    with torch.inference_mode(), (call := ModelCall(Run(), request, may_hold_a_cache=lambda: False)).as_current():
        out = call.guarded(lambda: compute({OVERRIDE: WITHOUT_OTHERS}))
    assert not call.run.report.redone and not call.run.report.repeated_model_calls
    return out


@pytest.mark.parametrize("mask", [None, (1, 1, 150), (150, 150)])
def test_whoever_kept_a_tensor_finds_it_unchanged(wan, long_calls, frees, mask):
    tensors = [x.flatten(2) for x in qkv(150, heads=4)]
    before, mask = [x.clone() for x in tensors], mask and torch.randn(mask).to(tensors[0])
    out = in_a_model_call(
        patched(wan.model), lambda options: hand_over(*map(Container, tensors), 4, mask, transformer_options=options)
    )
    exact = host.attention_pytorch(*tensors, 4, mask)
    assert frees[-1] and all(map(torch.equal, tensors, before)) and (out - exact).norm() < 0.03 * exact.norm()


def test_views_of_one_projection_run_in_head_groups_since_freeing_them_frees_nothing(long_calls):
    q, k, v = torch.zeros(1, 300, 3, 4, 64, dtype=torch.bfloat16).unbind(2)
    assert not launch.gains_by_freeing(Call(q, k, v, None, 1.0), fp8=True)
    assert [launch.gains_by_freeing(Call(q, k, v.clone(), None, 1.0), fp8) for fp8 in (True, False)] == [True, False]


def test_few_queries_run_in_head_groups_since_all_of_k_packed_would_take_more(long_calls):
    assert [launch.gains_by_freeing(Call(*qkv(queries, 300), None, 1.0), True) for queries in (30, 300)] == [
        False,
        True,
    ]


@pytest.mark.skipif(not HOST_HANDS_OVER, reason="this ComfyUI has no model that hands its inputs over")
def test_minimax(wan, long_calls, frees):
    from comfy.ldm.minimax.model import Attention

    layer = Attention(128, 4, 64, 1e-6, torch.bfloat16, DEVICE, comfy.ops.manual_cast).requires_grad_(False)
    for weight in layer.parameters():
        weight.normal_(1 if weight.ndim == 1 else 0, 0.1)
    x = torch.randn(200, 128).to(DEVICE, torch.bfloat16)
    out = in_a_model_call(patched(wan.model, "triton_fp8"), lambda options: layer(x, None, options))
    assert frees[-1] and (out - layer(x)).norm() < 0.05 * out.norm()


def freeing_at_size(wan, backend, batch, tokens):
    """What a checked call adds to its inputs' memory at its peak, in sizes of Q. The first call measures."""

    def attention(options):
        shape = (batch, tokens, 40 * 128)
        containers = [Container(torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)) for _ in range(3)]
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = hand_over(*containers, 40, transformer_options=options)
        return (torch.cuda.max_memory_allocated() - before) / out.nbytes

    model = patched(wan.model, backend)
    return [in_a_model_call(model, attention) for _ in range(2)][1]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", OWN)
def test_the_peak_of_memory_at_wan_14b_720p(wan, backend):
    sizes_of_q = freeing_at_size(wan, backend, 1, 75_600)
    print(f"{backend}: {sizes_of_q:.2f} sizes of Q")
    assert sizes_of_q < 0.6


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("backend", OWN)
def test_packed_data_past_32_bit_offsets_passes_its_check(wan, backend, frees):
    freeing_at_size(wan, backend, 200, 2176)
    torch.cuda.empty_cache()
    assert frees[-1]
