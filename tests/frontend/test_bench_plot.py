import json
import sys

import pytest
import torch
from PIL import Image

from sagepatch.cli import main
from sagepatch.cli.bench import attention, plot, steps
from sagepatch.cli.harness.server import Outcome
from support.planted import Planted
from support.tensors import DEVICE

STEPS = {
    "model": "wan",
    "dynamic_vram": False,
    "rows": {
        "stock": {"step_ms": 800.0, "speed_up": 1.0, "error": 0.0},
        "auto": {"step_ms": 400.0, "speed_up": 2.0, "error": 0.0123},
    },
    "failures": {"sage": "it raised"},
}


def test_a_measurement_is_drawn(tmp_path, monkeypatch, only_native):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "--table", "attention", "--cases", "small", "--json", "figures.json", "--plot"]) == 0
    figures = json.loads((tmp_path / "figures.json").read_text())
    bars = plot.chart_of(figures, "both").panels[0].bars
    assert {bar.name: bar.length for bar in bars} == {
        name: row["ms"] for name, row in figures["attention"]["cases"]["small"].items()
    }
    assert Image.open(tmp_path / "bench.png").format == "PNG"


def test_saved_figures_are_drawn_to_scale_with_their_errors(tmp_path):
    figures = {"device": "a card", "steps": [STEPS]}
    (tmp_path / "figures.json").write_text(json.dumps(figures), "utf-8-sig")  # As Notepad may save it.
    assert main(["bench", "--from-json", str(tmp_path / "figures.json"), "--plot", str(tmp_path / "steps.png")]) == 0
    colours = Image.open(tmp_path / "steps.png").convert("RGB").getcolors(2**24)
    areas = {"#{:02x}{:02x}{:02x}".format(*colour): count for count, colour in colours}
    assert areas[plot.STOCK] / areas[plot.OURS] == pytest.approx(2, rel=0.1)
    labels = [bar.label for bar in plot.chart_of(figures, "both").panels[0].bars]
    assert labels[1:] == ["400.0 ms, 2.00×, error 1.23%", "failed"]


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        (["--from-json", "absent.json"], "", "cannot be read"),
        (["--from-json", "figures.json"], "[1]", "holds no benchmark"),
        (["--from-json", "figures.json"], '{"device": "a card"}', "no figures to draw"),
        (["--table", "starts", "--plot"], "", "has no chart"),
        (["--cold"], "", "Add --table starts"),
        (["--paged-weights", "9"], "", "Add --vram dynamic"),
        (["--paged-weights", "nan", "--vram", "dynamic"], "", "Give 0 or more"),
        (["--plot", "chart.txt"], "", "End it in one of"),
        (["--plot", "absent/chart.png"], "", "Create it first"),
    ],
)
def test_bad_files_and_options_are_named(tmp_path, monkeypatch, capsys, arguments, content, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "figures.json").write_text(content)
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_without_matplotlib_nothing_is_measured(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["bench", "--plot"]) == 1
    printed = capsys.readouterr()
    assert "pip install matplotlib" in printed.err and not printed.out


def test_a_masked_case_is_timed_beside_the_same_call_unmasked(monkeypatch, only_native):
    monkeypatch.setitem(attention.CASES, "small-padded", attention.CASES["small"])
    figures = attention.measure(["small", "small-padded"], None, DEVICE)
    plain, masked = (case["auto"] for case in figures["cases"].values())
    assert "over_unmasked" not in plain
    assert f"{masked['over_unmasked'] - 1:+.1%}" in attention.as_text(figures)


@pytest.mark.parametrize("own_row_fails", [False, True])
def test_the_choice_of_auto_is_compared_with_the_fastest(monkeypatch, only_native, plant, own_row_fails):
    plant(Planted(seconds=0.2))
    kernels = attention._kernels

    def planted_times(functions, *_):
        return {name: 1.0 if name == "planted" else 3.0 for name in functions}

    def failing(call):
        return {name: kernel if name == "planted" else lambda: 1 / 0 for name, kernel in kernels(call).items()}

    monkeypatch.setattr(attention, "time_interleaved", planted_times)
    if own_row_fails:
        monkeypatch.setattr(attention, "_kernels", failing)
    figures = attention.measure(["small"], None, DEVICE)
    auto = figures["cases"]["small"]["auto"]
    assert auto["chose"].startswith("native") and auto.get("choice_over_fastest") == (None if own_row_fails else 3)
    assert attention.as_text(figures).count("+200.0%") == (1 if own_row_fails else 2)


def test_the_table_of_steps_says_when_a_row_does_not_repeat_itself():
    def runs(*sizes):
        return [Outcome(torch.full((4,), size), [1.0, 1.0], 0, {}, {}, "") for size in sizes]

    stock, steady = runs(5.0, 1.02, 1.0), runs(5.0, 1.0, 1.0)
    rows = {"stock": steps._figures(stock, stock), "auto": steps._figures(steady, stock)}
    setting = {"steps": 2, "depth": 1, "gigabytes": 12, "comfyui": "0.33.0", "kitchen_cuda": True, "run_apart": []}
    text = steps.as_text({**STEPS, **setting, "rows": rows})
    assert "Two runs of stock differ by 2.00%." in text and "Two runs of auto" not in text


def test_the_sparse_table_and_its_chart(tmp_path, monkeypatch, capsys):
    point = {"ms": 2.5, "mean": 0.04, "worst": 0.1}
    curves = {"triton_sparse/hopper": {"aim 9.0%": point | {"share": 0.2, "redone": 0}}, "Sol-Attn": {"tau 1.3": point}}
    figures = {"tokens": 32401, "curves": curves, "features": {"attention zeroed": 1.1}}
    monkeypatch.setattr("sagepatch.cli.bench.sparse.measure", lambda picture, device: figures)
    assert main(["bench", "--table", "sparse", "--plot", str(tmp_path / "chart.svg")]) == 0
    assert "| 2.50 | 4.0%" in capsys.readouterr().out and "Worst head" in (tmp_path / "chart.svg").read_text()
