"""The benchmark's tables of steps, workflows and first prompts, through the command and real servers."""

import json
from collections import Counter

import pytest

from sagepatch.cli import main
from sagepatch.cli.bench.templates import TEMPLATES, Template
from sagepatch.cli.harness.server import Server


@pytest.fixture
def bench(tmp_path):
    def run(table, *options, model="small-flux"):
        saved = tmp_path / "figures.json"
        assert main(["bench", "--table", table, "--models", model, "--steps", "2", "--json", str(saved), *options]) == 0
        (figures,) = json.loads(saved.read_text())["starts" if table == "starts" else "steps"]
        assert not figures["failures"]
        return figures["rows"]

    return run


def test_a_first_prompt(bench, capsys):
    ((name, row),) = bench("starts", "--rows", "native").items()
    assert name == "native" and sum(row["attention"]["calls"].values()) == 8
    assert 0 < row["first_step_seconds"] < row["prompt_seconds"]
    assert row["error"] is None and "needs the row stock" in capsys.readouterr().out


def test_a_step(bench, capsys):
    stock, native, zeroed = bench("steps", "--rows", "native", "attention-zeroed", "--rounds", "1").values()
    assert "native 8" in capsys.readouterr().out
    assert stock["error"] == 0 and native["error"] < 0.015 < zeroed["error"]
    assert native["speed_up"] == stock["step_ms"] / native["step_ms"]


def test_a_workflow_has_its_templates_sampler_and_its_share_of_the_blocks(bench, monkeypatch, capsys):
    monkeypatch.setitem(TEMPLATES, "small-wan", Template(30, "heun", 112, cfg=6, video=True))
    options = ["--depth", "0.34", "--rounds", "1", "--rows", "native", "attention-zeroed", "stock-again"]
    _, native, zeroed, again = bench("workflows", *options, model="small-wan").values()
    # One block of three has two calls, Heun calls the model three times in two steps, and CFG doubles the batch.
    shapes = native["last_run"]["attention"]["shapes"]
    assert sum(entry["calls"] for entry in shapes) == 6 and all(entry["shape"].startswith("2x") for entry in shapes)
    assert again["error"] == 0 and native["error"] < 0.015 < zeroed["error"]
    printed = capsys.readouterr().out
    assert "34% of its blocks" in printed and f"{native['speed_up']:.2f}x ({native['error']:.2%})" in printed


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ("--quick", "Add --table workflows"),
        ("--table workflows --depth 25", "such as 0.25"),
        ("--table workflows --depth nan", "such as 0.25"),
        ("--table workflows --vram full", "Leave out --vram"),
        ("--table workflows --models small-sd", "Use any of: z-image-int8"),
        ("--table quality --seeds 0", "1 or more"),
        ("--table quality --models flux", "Leave out --models"),
        ("--table quality --plot", "Leave out --plot"),
    ],
)
def test_options_that_do_not_go_together(options, cure, capsys):
    assert main(["bench", *options.split()]) == 1 and cure in capsys.readouterr().err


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
