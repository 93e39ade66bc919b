import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._inductor import utils
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

from sagepatch.compile_patches import cache, compiler
from sagepatch.compile_patches.cache import INDUCTOR_VARIABLE, TRITON_VARIABLE, CompileCache
from sagepatch.compile_patches.graphs import CompileOptions
from support.tensors import DEVICE


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for name in (INDUCTOR_VARIABLE, TRITON_VARIABLE):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)


@pytest.mark.parametrize("before", [None, default_cache_dir()])
def test_in_use_for_a_model_call_only(tmp_path, monkeypatch, before):
    if before:
        monkeypatch.setenv(INDUCTOR_VARIABLE, before)
    with (ours := CompileCache(tmp_path)).in_use():
        assert cache_dir() == str(ours.folder) and len(ours.folder.name) == 6
    assert os.environ.get(INDUCTOR_VARIABLE) == before and TRITON_VARIABLE not in os.environ


def test_the_users_own_variables_are_respected(tmp_path, monkeypatch):
    for name in (INDUCTOR_VARIABLE, TRITON_VARIABLE):
        monkeypatch.setenv(name, str(tmp_path / "mine"))
    with (ours := CompileCache(tmp_path)).in_use():
        assert cache_dir() == os.environ[TRITON_VARIABLE] == str(tmp_path / "mine")
        assert not ours.rebuild_after(OSError())


def test_an_unwritable_folder_is_done_without(tmp_path, fresh_cache, caplog):
    (tmp_path / "file").touch()
    with CompileCache(tmp_path / "file").in_use():
        assert cache_dir() == default_cache_dir()
    assert "Set SAGEPATCH_CACHE" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse a short library with an error")
def test_a_library_that_was_cut_short_is_deleted_before_it_can_be_loaded(tmp_path):
    whole, folder = Path(torch._C.__file__).read_bytes(), CompileCache(tmp_path).folder
    half = len(whole) // 2
    contents = {"whole": whole, "cut": whole[:half], "zeroed": whole[:half] + bytes(len(whole) - half), "empty": b""}
    for name, content in contents.items():
        (folder / f"{name}.so").write_bytes(content)
    CompileCache(tmp_path)
    assert [library.stem for library in folder.glob("*.so")] == ["whole"]


def test_keyed_by_versions_and_bounded(tmp_path, monkeypatch):
    folders = []
    for age, version in enumerate(["old", "newer", "current"]):
        monkeypatch.setattr(cache, "_versions", lambda version=version: version)
        folders.append(CompileCache(tmp_path).folder)
        (folders[-1] / "kernel").write_bytes(bytes(1000))
        os.utime(folders[-1] / "used", (age, age))
    for limit, kept in [(2500, [False, True, True]), (1500, [False, False, True]), (500, [False] * 3)]:
        monkeypatch.setattr(cache, "MOST_BYTES", limit)
        CompileCache(tmp_path)
        assert [(folder / "kernel").exists() for folder in folders] == kept


def test_real_inductor_hits_after_a_restart_and_rebuilds_what_is_damaged(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU()).to(DEVICE)

    def after_a_restart(folder):
        compiler.forget()
        (getattr(utils, "clear_caches", None) or utils.clear_inductor_caches)()
        torch._dynamo.utils.counters.clear()
        host = compiler.Host(CompileCache(folder))
        with torch.inference_mode(), compiler.CompiledModel(model, CompileOptions(), host).swapped_in():
            model(torch.randn(4, 8, device=DEVICE))
        assert host.report.compiled_calls == 1, host.report.fallbacks
        return torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]

    assert [after_a_restart(tmp_path / "a"), after_a_restart(tmp_path / "a")] == [0, 1]
    # Under another name, since this process has the sound binaries open.
    for path in (tmp_path / "a").rglob("*"):
        if path.is_file():
            (copy := tmp_path / "b" / path.relative_to(tmp_path / "a")).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(path.read_bytes()[:40])
    assert after_a_restart(tmp_path / "b") == 0
