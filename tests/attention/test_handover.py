"""What is copied or split before a third-party kernel sees it."""

import pytest
import torch

from sagepatch.attention import attend, checking, handover, recording
from sagepatch.attention.backends import NATIVE
from support import planted as faults
from support.planted import Planted
from support.tensors import error, qkv, served_by


@pytest.mark.parametrize("view", ["misaligned", "gaps between channels", "expanded", "far offsets"])
def test_a_view_that_a_kernel_could_misread_is_copied(plant, monkeypatch, view):
    backend, (q, k, v) = plant(Planted(offsets_64_bit=False)), qkv()
    monkeypatch.setattr(handover, "OFFSET_LIMIT", 100_000)
    v = {
        "misaligned": lambda: v.new_empty(v.numel() + 1)[1:].view(v.shape).copy_(v),
        "gaps between channels": lambda: v.repeat(1, 1, 1, 2)[..., ::2],
        "expanded": lambda: v[:, :, :1].expand(v.shape),
        "far offsets": lambda: v.repeat(1, 1, 8, 1)[:, :, :2],
    }[view]()
    assert error(served_by("planted", q, k, v), q, k, v) < 0.01
    (handed,) = backend.handed
    assert handed.q.data_ptr() == q.data_ptr() and handed.v.is_contiguous() and handed.v.storage_offset() == 0


@pytest.mark.parametrize("axis", range(3), ids=["batch", "queries", "heads"])
def test_an_axis_of_size_one_needs_no_copy_for_its_stride_of_zero(plant, axis):
    backend, (q, k, v) = plant(Planted()), qkv(**{"batch": 2, ["batch", "queries", "heads"][axis]: 1})
    q = torch.cat([q, q], dim=2)[:, :, q.shape[2] :]
    from_inductor = q.as_strided(q.shape, [0 if each == axis else q.stride(each) for each in range(4)])
    v = v.as_strided(v.shape, (0, 0, 0, 0))
    assert error(served_by("planted", from_inductor, k, v), q, k, v) < 0.01
    (handed,) = backend.handed
    assert handed.q.data_ptr() == q.data_ptr() and all(handed.q.stride()) and handed.v.is_contiguous()


def test_dense_tensors_past_the_offset_limit_are_split_by_heads_and_batch(plant, monkeypatch):
    backend, tensors = plant(Planted(offsets_64_bit=False)), qkv(keys=400, heads=4, kv_heads=2, batch=2)
    monkeypatch.setattr(handover, "OFFSET_LIMIT", 50_000)
    mask = torch.randn(2, 4, 70, 400).to(tensors[0])
    out, lse = served_by("planted", *tensors, mask=mask, return_lse=True)
    assert error(out, *tensors, mask=mask) < 0.01 and [x.k.shape for x in backend.handed] == [(1, 400, 1, 64)] * 4
    torch.testing.assert_close(lse, attend(*tensors, mask=mask, backend="native", return_lse=True)[1])


def test_a_batch_that_a_cuda_grid_cannot_hold_is_split(plant):
    """As in temporal attention, which has a picture's pixels in the batch."""
    backend, tensors = plant(Planted()), qkv(queries=3, keys=3, heads=1, dim=8, batch=70_000)
    assert error(served_by("planted", *tensors), *tensors) < 0.01
    assert [handed.q.shape[0] for handed in backend.handed] == [17_500] * 4


@pytest.mark.parametrize(("heads_that_fit", "served"), [(1, "native/default"), (0, "native/math")])
def test_sdpa_that_runs_out_of_memory_is_split_by_heads_and_then_by_rows(
    only_native, monkeypatch, heads_that_fit, served
):
    """Without a fused kernel SDPA holds every score, where ComfyUI's own attention works in chunks."""
    op = torch.ops.aten.scaled_dot_product_attention
    sdpa = op.default

    def short_of_memory(q, *args, **kwargs):
        if q.shape[1] > heads_that_fit:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return sdpa(q, *args, **kwargs)

    tensors = qkv(heads=4, dtype=torch.float32)
    monkeypatch.setattr(op, "default", short_of_memory)
    with recording() as report:
        assert error(attend(*tensors), *tensors) < 1e-3
    assert [kernel for kernel, _ in report.calls] == [served] and "native ran out of memory" in report.as_text()


def test_running_out_of_memory_in_every_way_reaches_the_caller(only_native, monkeypatch):
    monkeypatch.setattr(type(NATIVE), "run", lambda *_: faults.out_of_memory(None, None, 0))
    with pytest.raises(torch.OutOfMemoryError):
        attend(*qkv(dtype=torch.float32))


@pytest.mark.parametrize("fault", [faults.noise, faults.nan, faults.raising, faults.last_rows])
def test_a_bare_call_is_checked_at_once(plant, only_native, caplog, fault):
    plant(Planted(fault.__name__, fault))
    tensors = qkv(queries=500)
    for _ in range(2):
        assert error(attend(*tensors, backend=fault.__name__), *tensors) < 0.01
    assert caplog.text.count("redone with native") == 1


def test_a_kernel_that_hides_bad_input_does_not_get_away_with_it(plant, only_native):
    plant(Planted(fault=lambda out, call, number: out.nan_to_num()))
    q, k, v = qkv()
    v[0, 3, 0, 0] = torch.nan
    assert attend(q, k, v, backend="planted").isnan().any()


def test_a_right_causal_result_passes_its_check(plant, only_native):
    plant(Planted())
    with recording() as report:
        attend(*qkv(200, 200), backend="planted", causal=True)
    assert report.checked_calls == 1 and not report.redone


def test_later_checks_look_at_other_rows_and_always_at_the_last():
    first, later = (set(checking.sampled_rows(4608, turn, "cpu").tolist()) for turn in (0, 19))
    assert first & later == set(range(4600, 4608))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_mask_of_another_dtype(dtype):
    q, k, v = qkv()
    mask = torch.zeros(150, dtype=dtype, device=q.device)
    mask[:70] = torch.finfo(dtype).min
    assert error(attend(q, k, v, mask=mask, backend="native"), q, k[:, 70:], v[:, 70:]) < 0.01


@pytest.mark.parametrize(("shift", "words"), [(0.1, "was more than 5% off"), (torch.nan, "gave an LSE of NaN")])
def test_a_wrong_lse_on_the_users_own_data_is_redone(plant, only_native, shift, words):
    class WrongLse(Planted):
        def run(self, operands, call, variant):
            out, lse = super().run(operands, call, variant)
            return out, lse if faults.is_trial(call) else lse + shift

    plant(WrongLse())
    tensors = qkv()
    with recording() as report:
        _, lse = attend(*tensors, backend="planted", return_lse=True)
    assert words in report.as_text() and torch.equal(lse, attend(*tensors, backend="native", return_lse=True)[1])


def test_the_lse_of_a_row_that_sees_nothing_passes_its_check(plant, only_native):
    plant(Planted())
    tensors = qkv()
    mask = (torch.arange(70, device=tensors[0].device) < 66)[:, None].expand(70, 150)
    with recording() as report:
        _, lse = attend(*tensors, mask=mask, backend="planted", return_lse=True)
    assert lse[..., -1].isneginf().all() and report.checked_calls == 1 and not report.redone
