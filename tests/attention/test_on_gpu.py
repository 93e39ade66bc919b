"""Streams, CUDA graphs, huge offsets and `auto`, on a real card with every backend that is installed."""

import pytest
import torch

from sagepatch.attention import BadInputError, attend, recording, selection
from sagepatch.attention.backends import BACKENDS, NATIVE
from sagepatch.attention.backends.base import Candidate
from sagepatch.attention.call import Call
from sagepatch.attention.handover import run_candidate
from sagepatch.attention.request import Request
from sagepatch.attention.run import Run
from sagepatch.runtime import timing
from support.mma import MMA, MMA_VARIANTS
from support.tensors import DEVICE, OWN, bound, error, present_backends, qkv, served_by

pytestmark = pytest.mark.gpu
every_backend = pytest.mark.parametrize("backend", [*present_backends(), *MMA_VARIANTS], indirect=True)


def served_or_refused(backend, report):
    if BACKENDS[backend].limits_on(DEVICE).side_streams:
        return set(report.calls_by_backend()) == {backend}
    return (backend, "it runs on the default CUDA stream only") in report.passed_over


@every_backend
def test_a_side_stream(backend):
    q, k, v = qkv(1024, 1024, dim=128)
    late = torch.zeros_like(v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), recording(checks=False) as report:
        attend(q, k, v, backend=backend)
        torch.cuda._sleep(200_000_000)  # A kernel on any other stream would run before V is there.
        out = attend(q, k, late.copy_(v), backend=backend)
    torch.cuda.synchronize()
    assert served_or_refused(backend, report) and error(out, q, k, v) < 0.05


@every_backend
def test_cuda_graph_replay(backend):
    q, k, v = qkv(1024, 1024, dim=128)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with recording() as report:
        with torch.cuda.stream(stream):
            attend(q, k, v, backend=backend)
        with torch.cuda.graph(graph, stream=stream):
            out = attend(q, k, v, backend=backend)
    for x in (q, k, v):
        x.normal_()
    graph.replay()
    assert served_or_refused(backend, report) and error(out, q, k, v) < 0.05


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_without_a_warm_up_is_refused(fresh_cache):
    q, k, v = qkv()
    with pytest.raises(BadInputError, match="Run the same call once"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        attend(q, k, v)


@pytest.fixture(scope="module")
def fused_views():
    """Q, K and V of one buffer, whose last tokens lie beyond 2**32 elements."""
    buffer = torch.empty(1, 2176, 2**21, dtype=torch.bfloat16, device=DEVICE)
    yield buffer[..., :768].normal_().unflatten(2, (3, 2, 128)).unbind(2)
    del buffer
    torch.cuda.empty_cache()


@pytest.mark.xdist_group("large")
@every_backend
def test_fused_views_past_32_bit_offsets(backend, fused_views):
    q, k, v = fused_views
    out = served_by(backend, q, k, v)
    assert error(out[:, -128:], q[:, -128:], k, v) < bound(backend)


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(
    "backend",
    [*OWN, *MMA, *(name for name in ("native", "sage", "kitchen") if name in present_backends())],
    indirect=True,
)
def test_dense_tensors_past_32_bit_offsets(backend):
    q = torch.randn(1, 2**21 + 300, 8, 128, dtype=torch.bfloat16, device=DEVICE)
    _, k, v = qkv(1, 128, heads=8, dim=128)
    assert error(served_by(backend, q, k, v)[:, -400:], q[:, -400:], k, v) < bound(backend)
    torch.cuda.empty_cache()


@every_backend
def test_a_steady_model_call_never_waits_for_the_whole_queue(backend):
    run, tensors = Run(in_model=True), qkv(1024, 1024, dim=128)
    for step in range(3):
        run.step = step
        torch.cuda.set_sync_debug_mode("error" if step else "default")
        try:
            with run.model_call():
                attend(*tensors, backend=backend, precision="fast")
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert run.report.calls_by_backend() == {backend: 3} and not run.report.redone


def test_a_measurement_from_a_far_slower_card_is_taken_for_a_busy_one():
    pace = timing.Pace(DEVICE)
    now = pace.to_store()
    assert now > 0 and not pace.was_busy(now / 100) and pace.was_busy(100 * now)


def test_auto_repeats_its_bits_after_a_restart(fresh_cache, monkeypatch):
    monkeypatch.setattr(timing, "pace", lambda device: 1.0)  # Other tests may be loading the card.
    q, k, v = qkv(4096, 4096, heads=4, dim=128)
    with recording() as first_report:
        first = attend(q, k, v)
    selection.forget()
    with recording() as report:
        assert torch.equal(attend(q, k, v), first)
    assert first_report.measuring_seconds > 0 == report.measuring_seconds


@pytest.mark.parametrize("kind", ["bool", "additive", "lowest"])
@pytest.mark.parametrize("shape", [(2, 1, 1, 333), (1, 1, 190, 333), (2, 2, 190, 333), (1, 1, 190, 1)])
def test_a_mask_is_served_by_named_kernels_of_torch(fresh_cache, kind, shape):
    q, k, v = qkv(190, 333, dim=128, batch=2)
    visible = torch.rand(shape, device=DEVICE) < 0.7
    visible[..., :200] &= shape[3] == 1
    if kind == "lowest":
        visible[..., -1] = True
    hidden = torch.finfo(q.dtype).min if kind == "lowest" else -torch.inf
    mask = visible if kind == "bool" else q.new_zeros(shape).masked_fill(~visible, hidden)
    call = Call(q, k, v, mask, 128**-0.5)
    assert NATIVE.variants(call) == ("cudnn", "efficient", "default")
    for variant in ("cudnn", "efficient"):
        out, _ = run_candidate(Candidate(NATIVE, variant), call, Request())
        assert error(out, q, k, v, mask=mask) < bound("native"), variant
    with recording() as report:
        attend(q, k, v, mask=mask, precision="exact")
    assert "default" not in report.as_text() and not report.passed_over


@every_backend
def test_a_batch_that_a_cuda_grid_cannot_hold(backend):
    q, k, v = (torch.randn(66_000, tokens, 1, 64, dtype=torch.bfloat16, device=DEVICE) for tokens in (16, 128, 128))
    assert error(served_by(backend, q, k, v)[-99:], q[-99:], k[-99:], v[-99:]) < bound(backend)
