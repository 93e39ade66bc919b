"""The real sageattention 1.0.6, in Triton's interpreter on the CPU. Each fault is first shown without us."""

import importlib
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from sagepatch.attention import attend, recording
from support.random_calls import check_random_call
from support.tensors import DEVICE, error, qkv

FOLDER = os.environ.get("SAGE_1_DIR") or str(Path(sys.prefix, "sage1"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One assertion is all that keeps it out of the interpreter."""
    copy = shutil.copytree(FOLDER, tmp_path_factory.mktemp("sage") / "1", ignore=shutil.ignore_patterns("*.pyc"))
    core = copy / "sageattention" / "core.py"
    core.write_text(core.read_text().replace("assert q.is_cuda", "assert True"))
    return copy


@pytest.fixture
def sageattn(folder, fresh_cache, monkeypatch):
    def loaded():
        return [name for name in sys.modules if name.partition(".")[0] == "sageattention"]

    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(folder)
    package = importlib.import_module("sageattention")
    assert Path(package.__file__).is_relative_to(folder)
    yield lambda q, k, v, **options: package.sageattn(
        q, k.clone() if options.pop("copy", True) else k, v, "NHD", **options
    )
    for name in loaded():
        del sys.modules[name]


def half(**sizes):
    return qkv(**{"keys": 128, "dtype": torch.float16, **sizes})


def through_us(*tensors, **options):
    with recording() as report:
        out = attend(*tensors, backend="sage", **options)
    assert error(out, *tensors, **options) < 0.02
    return report.as_text()


def test_it_writes_to_k(sageattn):
    q, k, v = half()
    k += 3
    before, victim = k.clone(), k.clone()
    sageattn(q, victim, v, copy=False)
    assert not torch.equal(victim, before)
    assert "sage: 1 calls" in through_us(q, k, v) and torch.equal(k, before)


def test_it_is_wrong_for_a_ragged_key_length(sageattn):
    q, k, v = half(keys=77)
    assert error(sageattn(q, k, v), q, k, v) > 0.2
    assert "right only for a multiple of 64 keys" in through_us(q, k, v)


def test_it_drops_a_mask(sageattn):
    q, k, v = half()
    mask = torch.arange(128, device=DEVICE) < 64
    assert error(sageattn(q, k, v, attn_mask=mask), q, k, v, mask=mask) > 0.5
    assert "takes no mask" in through_us(q, k, v, mask=mask)


def test_it_drops_a_scale_by_its_usual_name(sageattn):
    q, k, v = half()
    assert error(sageattn(q, k, v, scale=0.03), q, k, v, scale=0.03) > 0.5
    assert "sage: 1 calls" in through_us(q, k, v, scale=0.03)


def test_it_drops_the_lse(sageattn):
    assert isinstance(sageattn(*half(), return_lse=True), torch.Tensor)
    assert attend(*half(), backend="sage", return_lse=True)[1].shape == (1, 2, 70)


def test_it_overflows_fp16_under_flat_attention(sageattn):
    q, k, v = half()
    q, v = q / 100, v + 2000
    assert not sageattn(q, k, v).isfinite().all()
    assert "sage gave NaN or infinity" in through_us(q, k, v)


@pytest.mark.parametrize(("dtype", "words"), [(torch.bfloat16, "gave NaN"), (torch.float32, "takes no float32")])
def test_it_narrows_v_to_fp16(sageattn, dtype, words):
    q, k, v = half(dtype=dtype)
    v[0, 5, 0, 0] = 1e5
    assert not sageattn(q, k, v).isfinite().all()
    assert words in through_us(q, k, v)


def test_it_raises_on_sd15s_head_sizes(sageattn):
    with pytest.raises(AssertionError, match="headdim"):
        sageattn(*half(dim=160))
    assert "takes no head size 160" in through_us(*half(dim=160))


def test_it_is_coarse_without_smoothing_as_the_host_calls_it(sageattn):
    q, k, v = half()
    k = k + 20 * torch.randn_like(k[:, :1])
    assert error(sageattn(q, k, v, smooth_k=False), q, k, v) > 0.05
    assert "Redone" not in through_us(q, k, v)


def test_it_is_coarse_with_outlier_channels(sageattn):
    q, k, v = half()
    k[..., :3] *= 50
    assert error(sageattn(q, k, v, sm_scale=0.015), q, k, v, scale=0.015) > 0.02
    with recording() as report:
        out = attend(q, k, v, scale=0.015, backend="sage", precision="high")
    assert error(out, q, k, v, scale=0.015) < 0.02 and "sage was more than 2% off" in report.as_text()


@pytest.mark.parametrize("seed", range(6))
def test_random_calls(sageattn, seed):
    check_random_call("sage", seed)
