"""The benchmark's tables of steps and of first prompts, through the command and real servers."""

import json
from collections import Counter

import pytest

from sagepatch.cli import main
from sagepatch.cli.harness.server import Server


@pytest.fixture
def bench(tmp_path):
    def run(table, *options, model="small-flux"):
        saved = tmp_path / "figures.json"
        assert main(["bench", "--table", table, "--models", model, "--steps", "2", "--json", str(saved), *options]) == 0
        (figures,) = json.loads(saved.read_text())[table]
        assert not figures["failures"]
        return figures["rows"]

    return run


def test_a_first_prompt(bench, capsys):
    ((name, row),) = bench("starts", "--rows", "auto").items()
    assert name == "auto" and sum(row["attention"]["calls"].values()) == 8
    assert 0 < row["first_step_seconds"] < row["prompt_seconds"]
    assert row["error"] is None and "needs the row stock" in capsys.readouterr().out


def test_a_step(bench, capsys):
    stock, native, zeroed = bench("steps", "--rows", "native", "attention-zeroed", "--rounds", "1").values()
    assert "native 8" in capsys.readouterr().out
    assert stock["error"] == 0 and native["error"] < 0.015 < zeroed["error"]
    assert native["speed_up"] == stock["step_ms"] / native["step_ms"]


@pytest.mark.gpu
def test_first_prompts_are_compared_with_stock(bench, capsys):
    zeroed, stock = bench("starts", "--rows", "attention-zeroed", "stock").values()
    assert stock["error"] == 0 and zeroed["error"] > 0.015 and f"{zeroed['error']:.2%}" in capsys.readouterr().out


@pytest.mark.gpu
def test_cold_rows_have_caches_of_their_own(bench, fresh_cache, monkeypatch):
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(variable, str(fresh_cache / variable))
    rows = bench("starts", "--cold", "--rows", "auto", "auto+compile", model="demo-wan")
    measured = {name: row["attention"]["measuring_seconds"] > 0 for name, row in rows.items()}
    assert measured == {"auto": True, "auto, restarted": False, "auto+compile": True, "auto+compile, restarted": False}
    assert not [path for path in fresh_cache.rglob("*") if path.is_file()]


@pytest.mark.gpu
def test_a_limit_on_paged_weights_and_the_hosts_compile_node_apart(bench, monkeypatch, capsys):
    servers, run = [], Server.run
    monkeypatch.setattr(Server, "run", lambda server, workflow: servers.append(server) or run(server, workflow))
    options = ["--vram", "dynamic", "--paged-weights", str(1 / 32), "--rounds", "1"]
    stock, ours, hosts = bench("steps", "--rows", "compile", "TorchCompileModel", *options, model="demo-wan").values()
    assert (stock["paged_bytes"], ours["paged_bytes"], hosts["paged_bytes"]) == (2**25, 2**25, 0)
    assert ours["error"] < 0.015 and not ours["last_run"]["compile"]["eager_calls"]
    assert list(Counter(servers).values()) == [4, 2]
    printed = capsys.readouterr().out
    assert "at most 0.03125 GiB" in printed and "TorchCompileModel ran last" in printed
