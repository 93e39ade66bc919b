"""The kernel that redoes a failed call on the GPU, and what happens where it cannot be trusted."""

import math

import pytest
import torch

from sagepatch.attention import attend, crashes, repair
from sagepatch.attention.call import Call
from sagepatch.attention.kernels import redo
from sagepatch.attention.repair import Finding, Row
from sagepatch.attention.run import Run
from sagepatch.runtime.ledger import Ledger
from support import planted as faults
from support.planted import Planted
from support.tensors import DEVICE, OWN, bound, error, qkv


def redone(q, k, v, scale=0.1, value=torch.nan, measured=0.0):
    """An output full of `value` after the kernel, and the finding."""
    ledger, out = Ledger(DEVICE, 2, repair.WORDS), torch.full(q.shape, value, dtype=q.dtype, device=DEVICE)
    row = Row(1, ledger.words[1])
    row.add_error(torch.tensor(measured, dtype=torch.float64, device=DEVICE))
    row.redo_if_failed(out, Call(q, k, v, None, scale), 0.05, scan=True)
    ledger.send()
    untouched, finding = repair.findings(ledger.read())
    assert untouched == Finding(True, False, 0.0)
    return out, finding


def in_a_model_call(run, *tensors, **options):
    with run.model_call():
        return attend(*tensors, **options)


@pytest.mark.parametrize(
    ("sizes", "scale"),
    [
        ({"queries": 1, "keys": 1}, 0.1),
        ({"queries": 130, "keys": 129, "dim": 128, "dtype": torch.float16}, 0.1),
        ({"queries": 65, "keys": 64, "dim": 40, "batch": 2, "heads": 4, "kv_heads": 2}, -0.2),
        ({"dim": 32}, 1e9),
    ],
)
def test_it_is_exact_on_views_of_any_shape(sizes, scale, monkeypatch):
    monkeypatch.setattr(redo, "MOST_PROGRAMS", 3)
    q, k, v = qkv(**sizes)
    q, v = q.transpose(1, 2).contiguous().transpose(1, 2), v.repeat_interleave(2, 3)[..., 1::2]
    out, finding = redone(q, k, v, scale)
    assert error(out, q, k, v, scale=scale) < bound("native", q.dtype) and finding == Finding(False, False, 0.0)


@pytest.mark.parametrize("poisoned", range(3), ids=["q", "k", "v"])
def test_it_says_when_the_exact_result_is_not_finite(poisoned):
    tensors = qkv()
    tensors[poisoned][0, -1, 1, 5] = torch.nan
    out, finding = redone(*tensors)
    assert finding.exact_was_not_finite and not out.isfinite().all()


@pytest.mark.parametrize(("measured", "kept"), [(0.03125, True), (0.0625, False), (math.inf, False)])
def test_only_a_result_over_the_bound_is_overwritten(measured, kept):
    out, finding = redone(*qkv(), value=0.0, measured=measured)
    assert out.any() != kept and finding == Finding(True, False, measured)


@pytest.mark.parametrize("broken", ["wrong", "raising", "always redoing"])
def test_a_repair_kernel_that_fails_its_trial_leaves_the_work_to_python(plant, monkeypatch, broken):
    kernel = redo.redo_if_failed
    replacements = {
        "wrong": lambda call, out, *rest: kernel(call, out, *rest) or out.mul_(1.1),
        "raising": lambda *_: faults.out_of_memory(None, None, None),
        "always redoing": lambda call, out, alarm, error, bound, beyond: kernel(call, out, alarm, error, -1.0, beyond),
    }
    monkeypatch.setattr(redo, "redo_if_failed", replacements[broken])
    monkeypatch.setattr(repair, "_passed_trial", {})
    plant(Planted(fault=faults.nan))
    run, tensors = Run(in_model=True), qkv(keys=100)
    assert error(in_a_model_call(run, *tensors, backend="planted"), *tensors) < bound("native")
    assert list(run.report.redone) == [("planted", "gave NaN or infinity", "native")]


def test_a_trial_that_crashed_the_gpu_is_not_made_again_at_the_next_start(plant, monkeypatch):
    def crash(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(redo, "redo_if_failed", crash)
    monkeypatch.setattr(repair, "_passed_trial", {})
    backend, tensors = plant(Planted()), qkv(keys=100)
    with pytest.raises(RuntimeError, match="illegal"):
        in_a_model_call(Run(in_model=True), *tensors, backend="planted")
    assert crashes.earlier_crash(repair.REDO_KERNEL, DEVICE) and not crashes.earlier_crash(backend, DEVICE)
    assert error(in_a_model_call(Run(in_model=True), *tensors, backend="planted"), *tensors) < bound("native")


@pytest.mark.parametrize("fault", [None, faults.noise])
def test_a_later_error_in_the_kernel_hands_the_checks_to_python_and_blames_no_backend(plant, monkeypatch, fault):
    monkeypatch.setattr(repair, "_passed_trial", {})
    backend, tensors = plant(Planted()), qkv(keys=100)
    in_a_model_call(Run(in_model=True), *tensors, backend="planted")
    monkeypatch.setattr(redo, "redo_if_failed", lambda *_: 1 / 0)
    backend.fault = fault
    assert error(in_a_model_call(run := Run(in_model=True), *tensors, backend="planted"), *tensors) < bound("native")
    assert [why for _, why, _ in run.report.redone] == ["was more than 5% off"] * bool(fault)


def test_only_the_trial_counts_as_compiling(plant):
    plant(Planted())
    for run in (Run(in_model=True), Run(in_model=True)):
        in_a_model_call(run, *qkv(keys=100), backend="planted")
    assert run.report.compiling_seconds == 0


@pytest.mark.parametrize("options", [{"causal": True}, {"mask": torch.arange(100, device=DEVICE) < 50}], ids=list)
def test_a_call_that_it_cannot_take_is_mended_by_python_at_once(plant, options):
    plant(Planted(fault=faults.nan))
    run, tensors = Run(in_model=True), qkv(keys=100)
    assert error(in_a_model_call(run, *tensors, backend="planted", **options), *tensors, **options) < bound("native")
    assert list(run.report.redone) == [("planted", "gave NaN or infinity", "native")]


def test_nan_from_a_masked_call_is_not_blamed_on_the_next_or_on_the_model(plant):
    plant(Planted(fault=lambda out, call, number: out if call.mask is None else out * torch.nan))
    run, (q, k, v), mask = Run(in_model=True), qkv(keys=100), torch.arange(100, device=DEVICE) < 50
    with run.model_call():
        out = attend(attend(q, k, v, mask=mask, backend="planted"), k, v, backend="planted")
    run.finish()
    assert out.isfinite().all() and not run.exact_was_not_finite
    assert list(run.report.redone.values()) == [["call 1"]]


def test_a_full_ledger_leaves_the_other_sites_to_python(plant, monkeypatch):
    monkeypatch.setattr("sagepatch.attention.run.MOST_LEDGER_ROWS", 1)
    plant(Planted(fault=faults.nan))
    run, tensors = Run(in_model=True), qkv(keys=100)
    with run.model_call():
        assert all(error(attend(*tensors, backend="planted"), *tensors) < bound("native") for _ in range(2))
    run.finish()
    assert {why[2]: sites for why, sites in run.report.redone.items()} == {
        "exact attention": ["call 1"],
        "native": ["call 2"],
    }


@pytest.mark.gpu
@pytest.mark.parametrize("backend", OWN)
def test_python_is_back_before_the_gpu_has_checked_and_redone_the_call(backend):
    q, k, v = qkv(3000, 3000, heads=12, dim=128)
    k[..., :3] *= 300  # Too wide a range for INT8.
    in_a_model_call(Run(in_model=True), q, k, v, backend=backend)
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000_000)
    out = in_a_model_call(run := Run(in_model=True), q, k, v, backend=backend)
    assert not torch.cuda.current_stream().query()
    run.finish()
    assert list(run.report.redone) == [(backend, "was more than 5% off", "exact attention")]
    assert error(out, q, k, v) < bound("native")


@pytest.mark.gpu
def test_a_model_call_can_be_captured_after_its_warm_up():
    run, graph, stream, tensors = (
        Run(in_model=True),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
        qkv(1024, 1024, dim=128),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        in_a_model_call(run, *tensors, backend="triton_int8")
    with torch.cuda.graph(graph, stream=stream):
        out = in_a_model_call(run, *tensors, backend="triton_int8")
    graph.replay()
    run.finish()
    assert error(out, *tensors) < bound("triton_int8") and run.report.checked_calls == 1


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_offsets_past_32_bits():
    q = torch.randn(1, 2**21 + 300, 8, 128, dtype=torch.bfloat16, device=DEVICE)
    _, k, v = qkv(1, 128, heads=8, dim=128)
    assert error(redone(q, k, v)[0][:, -400:], q[:, -400:], k, v, scale=0.1) < bound("native")
