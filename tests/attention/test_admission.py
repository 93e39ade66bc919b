"""A build is tried before it is trusted, and one that crashed is left out."""

import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from sagepatch.attention import BackendUnavailableError, attend, crashes, recording, selection
from sagepatch.attention.backends import BACKENDS
from sagepatch.attention.run import Run
from support import planted as faults
from support.planted import Planted
from support.tensors import DEVICE, error, qkv

pytestmark = pytest.mark.usefixtures("only_native")


class DropsTheScale(Planted):
    def run(self, operands, call, variant):
        return super().run(operands, faults.replace(call, scale=call.head_dim**-0.5), variant)


class WritesToK(Planted):
    def run(self, operands, call, variant):
        operands.k.sub_(operands.k.mean(1, keepdim=True))
        return super().run(operands, call, variant)


class LseInBase2(Planted):
    def run(self, operands, call, variant):
        out, lse = super().run(operands, call, variant)
        return out, None if lse is None else lse * 1.4427


class DropsTheMask(Planted):
    def run(self, operands, call, variant):
        return super().run(operands, faults.replace(call, mask=None), variant)


def off_over_many_tiles(out, call, number):
    return out * 1.13 if call.keys > 128 else out


BROKEN = {
    "13% off over many tiles": (lambda: Planted(fault=off_over_many_tiles, faulty_in_trial=True), "13% off at 333"),
    "noise": (lambda: Planted(fault=faults.noise, faulty_in_trial=True), "% off at 77 keys"),
    "nan": (lambda: Planted(fault=faults.nan, faulty_in_trial=True), "not finite"),
    "raises": (lambda: Planted(fault=faults.raising, faulty_in_trial=True), "no kernel image"),
    "drops the scale": (DropsTheScale, "% off"),
    "writes to K": (WritesToK, "wrote to its inputs"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_build_never_serves_a_call(plant, monkeypatch, case):
    make, words = BROKEN[case]
    backend, tensors = plant(make()), qkv()
    faults.slow_down_native(monkeypatch, 0.01)
    with recording() as report:
        assert error(attend(*tensors), *tensors) < 0.01
    assert words in report.as_text() and "install another build" in report.as_text() and not backend.handed
    with pytest.raises(BackendUnavailableError, match=words):
        attend(*tensors, backend="planted")


def test_a_wrong_lse_bars_only_calls_that_want_it(plant):
    plant(LseInBase2())
    with recording() as report:
        attend(*qkv(), backend="planted", return_lse=True)
        attend(*qkv(), backend="planted")
    assert report.calls_by_backend() == {"native": 1, "planted": 1} and "its LSE was wrong" in report.as_text()


def test_a_dropped_mask_bars_only_calls_that_have_one(plant):
    plant(DropsTheMask())
    with recording(checks=False) as report:
        attend(*qkv(), backend="planted")
        attend(*qkv(), backend="planted", mask=torch.arange(150, device=DEVICE) < 100)
    assert report.calls_by_backend() == {"planted": 1, "native": 1} and "in its self-test" in report.as_text()


def closed_during(work, backend, process, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(crashes, "os", SimpleNamespace(getpid=lambda: process))
        crashes.suspect(backend, DEVICE, "the process ended during its self-test", work=repr(work))


def test_only_the_work_that_was_cut_short_clears_its_strike(fresh_cache, monkeypatch):
    backend = BACKENDS["triton_int8"]
    for process, succeeding in enumerate(["trial", "trial", "another trial"]):
        closed_during("trial", backend, process, monkeypatch)
        assert crashes.earlier_crash(backend, DEVICE) is None
        with crashes.watched(backend, DEVICE, succeeding):
            pass
    closed_during("trial", backend, 3, monkeypatch)
    assert "the process ended" in crashes.earlier_crash(backend, DEVICE)


def test_a_ban_of_uncertain_cause_ends_and_grows_with_each_strike(plant, monkeypatch):
    def is_banned_after(hours):
        monkeypatch.setattr(crashes, "time", SimpleNamespace(time=lambda: time.time() + 3600 * hours))
        return crashes.earlier_crash(backend, DEVICE) is not None

    backend = plant(Planted())
    closed_during("trial", backend, 1, monkeypatch)
    assert [is_banned_after(hours) for hours in (0.5, 2)] == [True, False]
    closed_during("trial", backend, 2, monkeypatch)
    assert [is_banned_after(hours) for hours in (2, 25)] == [True, False]
    crashes.suspect(backend, DEVICE, "its self-test crashed the GPU", certain=True)
    assert is_banned_after(10**6)


CRASH = """
import os, runpy, sys
runpy.run_path(sys.argv[1] + "/../__init__.py")["_import"]("attention")
sys.path.insert(0, sys.argv[1])
from sagepatch.attention import attend
from sagepatch.attention.backends import BACKENDS
from support.planted import Planted
from support.tensors import qkv
BACKENDS["planted"] = Planted(fault=lambda *_: os._exit(7), faulty_in_trial=True)
attend(*qkv(), backend="planted")
"""


def test_a_trial_that_ended_the_process_is_remembered(plant, fresh_cache, tmp_path):
    assert subprocess.run([sys.executable, "-c", CRASH, str(Path(__file__).parents[1])], cwd=tmp_path).returncode == 7
    plant(Planted())
    with pytest.raises(BackendUnavailableError, match="the process ended during its self-test") as raised:
        attend(*qkv(), backend="planted")
    Path(re.search("delete (.*) and restart", str(raised.value))[1]).unlink()
    selection.forget()
    with recording() as report:
        attend(*qkv(), backend="planted")
    assert report.calls_by_backend() == {"planted": 1} and not list(fresh_cache.glob("crashes/*.json"))


def test_a_trial_that_is_still_running_is_no_crash(plant):
    backend = plant(Planted())
    with crashes.watched(backend, DEVICE):
        assert crashes.earlier_crash(backend, DEVICE) is None


def test_a_gpu_fault_in_mid_run_is_remembered(plant):
    backend, run = plant(Planted()), Run()
    run.backends_used.add((backend, DEVICE))
    run.remember_crash(ValueError("some other error"))
    assert crashes.earlier_crash(backend, DEVICE) is None
    run.remember_crash(RuntimeError("CUDA error: unspecified launch failure"))
    assert "the GPU crashed in a run that used it" in crashes.earlier_crash(backend, DEVICE)
