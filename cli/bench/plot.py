"""Draws the benchmark's figures as a chart. Each time stands beside the error of the same output."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import CommandError

FORMATS = (".png", ".svg", ".pdf")
OURS, OTHERS, STOCK = "#1f77b4", "#9ecae1", "#8c8c8c"
WIDTH_INCHES, BAR_INCHES, HEADING_INCHES = 9.0, 0.27, 0.95


class Bar(NamedTuple):
    name: str
    length: float
    label: str


class Panel(NamedTuple):
    title: str
    unit: str
    bars: list[Bar]


class Chart(NamedTuple):
    device: str
    panels: list[Panel]


def check_ready(file: Path) -> None:
    """Before measuring, which takes minutes."""
    if file.suffix.lower() not in FORMATS:
        raise CommandError(f"{file.name} names no format that can be drawn. End it in one of: {', '.join(FORMATS)}.")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise CommandError(f'--plot needs matplotlib. Run: "{sys.executable}" -m pip install matplotlib') from error


def chart_of(figures: dict[str, Any], table: str) -> Chart:
    panels: list[Panel] = []
    if table != "steps" and "attention" in figures:
        panels += [_call_panel(case, kernels) for case, kernels in figures["attention"]["cases"].items()]
        panels += [_error_panel(case, kernels) for case, kernels in figures["attention"]["errors"].items()]
    if table != "attention":
        panels += map(_step_panel, figures.get("steps", []))
    return Chart(figures["device"], panels)


def _call_panel(case: str, kernels: dict[str, Any]) -> Panel:
    bars = [
        Bar(name, row["ms"], f"{row['ms']:.4g} ms, error {row['error']:.1%}") if "ms" in row else Bar(name, 0, "failed")
        for name, row in kernels.items()
    ]
    return Panel(f"One attention call: {case}", "milliseconds; error against float64", bars)


def _error_panel(case: str, kernels: dict[str, Any]) -> Panel:
    bars = [
        Bar(name, 100 * row["error"], f"{row['error']:.1%}") if "error" in row else Bar(name, 0, "failed")
        for name, row in kernels.items()
    ]
    return Panel(f"Error of one call: {case}", "percent, against float64", bars)


def _step_panel(table: dict[str, Any]) -> Panel:
    bars = [
        Bar(name, row["step_ms"], f"{row['step_ms']:.1f} ms, {row['speed_up']:.2f}×, error {row['error']:.2%}")
        for name, row in table["rows"].items()
    ]
    bars += [Bar(name, 0, "failed") for name in table["failures"]]
    title = f"One sampling step: {table['model']}, random weights"
    title += f", {table['depth']:.0%} of its blocks" if table.get("depth", 1) < 1 else ""
    title += ", dynamic VRAM" if table["dynamic_vram"] else ""
    title += f" in {table['gigabytes']} GB" if table.get("gigabytes") else ""
    return Panel(title, "milliseconds; speed and error of the final latent against stock", bars)


def draw(chart: Chart, file: Path) -> None:
    from matplotlib.figure import Figure

    device, shown = chart
    if not shown:
        raise CommandError("There are no figures to draw. Check --table, or measure again.")
    heights = [len(panel.bars) * BAR_INCHES for panel in shown]
    figure = Figure((WIDTH_INCHES, sum(heights) + HEADING_INCHES * len(shown) + 0.4), layout="constrained")
    figure.suptitle(f"{device}. Shorter is better.", fontsize=10, parse_math=False)
    for panel, axes in zip(shown, figure.subplots(len(shown), squeeze=False, height_ratios=heights).flat, strict=True):
        names, lengths, labels = zip(*panel.bars, strict=True)
        axes.bar_label(axes.barh(names, lengths, color=list(map(_colour, names))), labels, padding=4, fontsize=9)
        axes.set_title(panel.title, loc="left", fontsize=11, fontweight="bold")
        axes.set_xlabel(panel.unit, fontsize=9)
        axes.margins(x=0.45, y=0.02)  # Room for the labels.
        axes.invert_yaxis()
        axes.tick_params(labelsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=130)


def _colour(name: str) -> str:
    if name in ("stock", "native/flash"):
        return STOCK
    return OURS if name.startswith("auto") else OTHERS
