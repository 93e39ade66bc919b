"""The `mma.sync` kernel against its reference, its lists of tiles, and how it is compiled and offered."""

import json
from types import SimpleNamespace

import pytest
import torch

from sagepatch.attention.backends import BACKENDS
from sagepatch.attention.call import Call
from sagepatch.attention.kernels import launch, mma_launch, nvrtc
from sagepatch.attention.kernels.mma_launch import TileLists
from sagepatch.attention.kernels.mma_reference import quantised_reference
from sagepatch.attention.kernels.packed import pack_keys_and_values
from sagepatch.attention.kernels.reference import reference_attention, worst_head_error
from sagepatch.attention.kernels.tiles import ADA
from support.mma import FORMS, skip_without_fp8
from support.tensors import DEVICE, INT8_PV, bound, error, qkv

pytestmark = pytest.mark.usefixtures("mma_anywhere")
every_form = pytest.mark.parametrize("form", FORMS)


def on_cpu(call):
    return Call(call.q.cpu(), call.k.cpu(), call.v.cpu(), None, call.scale)


def bound_of(form):
    return bound(form.partition("/")[0])


def integers(rows):
    return torch.tensor(rows, dtype=torch.int32, device=DEVICE)


def listed(call, lists):
    """The output, which is NaN wherever nothing is stored."""
    fp8, tiles = FORMS[INT8_PV]
    out, packed = torch.full_like(call.q, torch.nan), pack_keys_and_values(call, fp8, tiles)
    mma_launch.attend_with_mma(call, packed, (out, None), integers([0]), fp8, tiles, lists)
    return out


@every_form
@pytest.mark.parametrize("inputs", ["normal", "outliers", "peaked"])
def test_the_reference_meets_its_backends_bound(form, inputs):
    q, k, v = qkv(64, 2000, dim=128)
    if inputs == "outliers":
        q[..., :2] *= 8
        k[..., :2] *= 8
        v[..., 5:9] *= 30
    call = on_cpu(Call(q, k, v, None, 0.15 if inputs == "peaked" else None))
    assert error(quantised_reference(call, *FORMS[form]), call.q, call.k, call.v, scale=call.scale) < bound_of(form)


@pytest.mark.parametrize(
    ("form", "dim", "dtype"), [*((form, 128, torch.bfloat16) for form in FORMS), (INT8_PV, 40, torch.float16)]
)
def test_the_kernel_rounds_as_its_reference_does(form, dim, dtype):
    skip_without_fp8(FORMS[form][0])
    q, k, v = qkv(140, 200, heads=2, kv_heads=1, dim=dim, dtype=dtype)
    v[..., 3] *= 4
    v[:, 70] /= 50
    call = Call(q, k, v, None, None, wants_lse=True)
    out, lse = launch.quantised_attention(call, *FORMS[form])
    assert worst_head_error(out.cpu(), quantised_reference(on_cpu(call), *FORMS[form])) < error(out, q, k, v) / 4
    torch.testing.assert_close(lse.double(), reference_attention(q, k, v)[1], rtol=0, atol=0.05)


def test_scores_and_values_that_grow_from_tile_to_tile():
    """Each tile is a like share of the result."""
    q, k, v = qkv(20, 256, heads=1)
    q[..., 0] = 8
    k[0, :, 0, 0] = torch.tensor([0.0, -7, 14, 0]).repeat_interleave(64).to(k)  # 14 is 2**20 times the weight.
    v *= torch.tensor([1e6, 1e9, 1, 1e6]).repeat_interleave(64)[:, None, None].to(v)
    assert error(launch.quantised_attention(Call(q, k, v, None, None), *FORMS[INT8_PV])[0], q, k, v) < bound(INT8_PV)


@pytest.mark.parametrize(("size", "at"), [(0.02, 0), (0.0, 100), (0.4, 0), (1.0, 0)])
@pytest.mark.parametrize("mean", [0, 4])
def test_the_other_keys_in_the_tile_of_a_sink(size, at, mean):
    """The sink outweighs each 665 times, so that in 8 bits they would round to zero."""
    q, k, v = qkv(32, 128, heads=1, dim=128)
    q, k = q / 4, k / 4
    q[..., 0], k[..., 0] = 8, 0
    k[:, at, :, 0] = 6.5 * 128**0.5 / 8
    v += mean
    v[:, at] *= size
    assert error(launch.quantised_attention(Call(q, k, v, None, None), *FORMS[INT8_PV])[0], q, k, v) < bound(INT8_PV)


@pytest.mark.parametrize("size", [3, 30, 1e4])
def test_a_large_value_in_each_tile_that_no_query_attends_to(size):
    q, k, v = qkv(32, 192, heads=1, dim=128)
    q[..., 0], k[..., 0], k[:, 5::64, :, 0] = 8, 0, -25
    v[:, 5::64] *= size
    assert error(launch.quantised_attention(Call(q, k, v, None, None), *FORMS[INT8_PV])[0], q, k, v) < bound(INT8_PV)


def test_hidden_keys_may_hold_anything_and_a_row_that_sees_none_gives_zeros():
    q, k, v = qkv(20, 200, heads=1, batch=2)
    k[:, 100:] *= 1e30
    v[:, 100:, :, 3] *= 1e30
    mask = torch.arange(200, device=DEVICE) < integers([100, 0])[:, None, None, None]
    out, _ = launch.quantised_attention(Call(q, k, v, mask, None), *FORMS[INT8_PV])
    assert error(out[:1], q[:1], k[:1], v[:1], mask=mask[:1]) < bound(INT8_PV) and not out[1].any()


def test_queries_that_are_not_aligned():
    q, k, v = qkv(20, 70, heads=1)
    shifted = q.new_empty(q.numel() + 1)[1:].view_as(q).copy_(q)
    aligned, other = (launch.quantised_attention(Call(x, k, v, None, None), *FORMS[INT8_PV])[0] for x in (q, shifted))
    assert torch.equal(aligned, other)


@pytest.mark.parametrize("spoilt", ["", "q", "k", "v"])
def test_nan_stays_so_and_sets_the_alarm(spoilt):
    tensors, alarm = dict(zip("qkv", qkv(20, 128, heads=1), strict=True)), integers([0])
    if spoilt:
        tensors[spoilt][0, 11, 0, 7] = torch.nan
    out, _ = launch.quantised_attention(Call(*tensors.values(), None, None, alarm=alarm), *FORMS[INT8_PV])
    assert bool(alarm) == bool(out.isnan().any()) == bool(spoilt)


def test_a_list_of_every_tile_changes_no_bit():
    call = Call(*qkv(140, 200, heads=1), None, None)
    out = listed(call, TileLists(integers([[0, 1, 2, 3]] * 2), integers([4, 4])))
    assert torch.equal(out, launch.quantised_attention(call, *FORMS[INT8_PV])[0])


def test_each_block_of_queries_attends_to_its_own_list():
    q, k, v = qkv(300, 200, heads=1)
    order, tile_of_key = torch.randperm(300).to(DEVICE), torch.arange(200, device=DEVICE) // 64
    biases = torch.randn(3, 64).to(DEVICE)  # For the last tile, of which 8 keys are real.
    biases[:, 8:] = -torch.inf
    tiles, counts = integers([[3, 0, 9], [9, 9, 9], [2, 1, 3]]), integers([2, 0, 3])
    lists = TileLists(tiles, counts, order.int()[None], 3, biases, blocks=integers([2, 0, 1]))
    out = listed(Call(q, k, v, None, None), lists)
    assert out[:, order[128:256]].isnan().all()
    for block, skipped in ((0, [1, 2]), (2, [0])):
        rows = order[128 * block :][:128]
        mask = torch.where(torch.isin(tile_of_key, integers(skipped)), -torch.inf, 0)
        mask[192:] = biases[block, :8] * torch.tensor(2.0).log()
        assert error(out[:, rows], q[:, rows], k, v, mask=mask) < bound(INT8_PV)


def test_other_calls_and_a_torch_without_nvrtc_get_the_portable_kernel(monkeypatch):
    def offered(call):
        return [tiles.mma for tiles in launch.tiles_for(call, ADA, False)]

    q, k, v = qkv()
    plain, full_mask = Call(q, k, v, None, None), torch.ones(70, 150, dtype=torch.bool, device=DEVICE)
    assert offered(plain) == offered(Call(q, k, v, full_mask[0], None, wants_lse=True)) == [True, False, False, False]
    others = [Call(*qkv(dim=dim), None, None) for dim in (32, 60, 160)]
    others += [Call(q, k, v, full_mask, None), Call(q, k, v, None, None, causal=True)]
    others += [Call(*qkv(dtype=torch.float32), None, None)]
    assert all(BACKENDS[INT8_PV].refusals(call) and not any(offered(call)) for call in others)
    monkeypatch.setattr(nvrtc, "version", lambda: (0, 0))
    assert not any(offered(plain)) and "update torch" in BACKENDS[INT8_PV].library_problems(DEVICE)[0]


def test_compiled_code_is_kept_until_it_is_damaged_or_its_source_changes(fresh_cache, tmp_path, monkeypatch):
    source, header, compiles, compile_ = tmp_path / "ünï.cu", tmp_path / "value.cuh", [], nvrtc._compile
    source.write_text('#include "value.cuh"\nextern "C" __global__ void store(int* x) { *x = VALUE; }')
    header.write_text("#define VALUE 1")
    monkeypatch.setattr(nvrtc, "_compile", lambda *arguments: compiles.append(1) or compile_(*arguments))
    first = nvrtc.compile_to_cubin(source, ["-arch=sm_86"])
    assert nvrtc.compile_to_cubin(source, ["-arch=sm_86"]) == first and len(compiles) == 1
    (stored,) = (fresh_cache / "kernels").iterdir()
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"cubin": "AAAA"}))
    assert nvrtc.compile_to_cubin(source, ["-arch=sm_86"]).startswith(b"\x7fELF") and len(compiles) == 2
    header.write_text("#define VALUE unknown")
    with pytest.raises(RuntimeError, match='"unknown" is undefined'):
        nvrtc.compile_to_cubin(source, ["-arch=sm_86"])


def test_nvrtc_is_found_where_a_windows_wheel_keeps_it(tmp_path, monkeypatch):
    needed = ["nvrtc-builtins64_128.dll", "nvrtc64_120_0.dll"]
    (tmp_path / "lib").mkdir()
    for name in (*needed, "nvrtc-builtins.alt64_128.dll", "nvrtc64_120_0.alt.dll"):
        (tmp_path / "lib" / name).touch()
    loaded, wheel = [], SimpleNamespace(__file__=tmp_path / "__init__.py", version=SimpleNamespace(cuda="12.8"))
    monkeypatch.setattr(nvrtc, "torch", wheel)
    monkeypatch.setattr(nvrtc, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(nvrtc, "ctypes", SimpleNamespace(CDLL=loaded.append))
    nvrtc._compiler.__wrapped__()
    assert loaded == [str(tmp_path / "lib" / name) for name in needed]
