"""`sagepatch bench`."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import torch

from ...runtime.environment import describe_device
from ..demo import painting
from ..errors import CommandError
from ..harness.workflows import paged_weights_node
from . import attention, plot, quality, sparse, starts, steps, templates
from .activations import dinov2_activations
from .rows import Rows, chosen_rows
from .servers import VRAM

DEFAULT_PICTURE = Path("bench.png")
DEFAULT_STEPS = 7
TABLES = ("attention", "steps", "both", "workflows", "starts", "quality", "sparse")
TABLES_HELP = (
    "both: attention and steps; workflows: what people run; starts: a first prompt; quality: PSNR of pictures; "
    "sparse: error against time on facebook/dinov2-small, which it downloads once"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--table", choices=TABLES, default="both", help=TABLES_HELP)
    option("--json", type=Path, metavar="FILE", help="also write the figures there")
    option("--plot", type=Path, nargs="?", const=DEFAULT_PICTURE, metavar="FILE", help="also draw a chart (bench.png)")
    option("--from-json", type=Path, metavar="FILE", help="measure nothing: draw the figures that --json saved")
    option("--cases", nargs="+", choices=attention.CASES, help="attention shapes (default: the six real ones)")
    option("--dinov2", action="store_true", help="add errors on a trained model; downloads facebook/dinov2-small once")
    option("--models", nargs="+", choices=steps.MODELS, help="default: flux and wan, or every workflow")
    option("--rows", nargs="+", metavar="ROW", help="ways to sample, as the table names them (default: all)")
    option("--steps", type=int, help="steps in each run (default: 7; quality: 20; workflows: their own, if fewer)")
    option("--rounds", type=int, default=2, help="timed runs of each row, interleaved (default: 2)")
    option("--vram", choices=VRAM, help="full, the default, is --highvram; or dynamic VRAM (in 12 or 24 GB)")
    option("--paged-weights", type=float, metavar="GIB", help="the most that dynamic VRAM may keep on the card")
    option("--cold", action="store_true", help="starts: each row with empty caches of its own, then restarted")
    option("--quick", action="store_true", help="workflows: stock against both nodes, --depth 0.25, --steps 8")
    option("--depth", type=float, metavar="SHARE", help="workflows: cut video models' blocks and memory to this share")
    option("--picture", type=Path, metavar="FILE", help="sparse: what the model sees (default: ComfyUI's example)")
    option("--seeds", type=int, default=16, help="quality: pictures in each row (default: 16)")


def run(options: argparse.Namespace) -> int:
    if (options.steps is not None and options.steps < 2) or options.rounds < 1:
        raise CommandError("A step's time needs --steps of 2 or more and --rounds of 1 or more.")
    if options.seeds < 1:
        raise CommandError("A PSNR needs --seeds of 1 or more.")
    if options.table == "quality" and (options.models or options.vram):
        raise CommandError("The quality table has its own small model. Leave out --models and --vram.")
    _check_workflows(options)
    if options.cold and options.table != "starts":
        raise CommandError("Only the starts table has a cold row. Add --table starts, or leave out --cold.")
    if options.paged_weights is not None:
        if options.vram in (None, "full") and options.table != "workflows":
            raise CommandError("Only dynamic VRAM pages weights. Add --vram dynamic, or leave out --paged-weights.")
        if not 0 <= options.paged_weights < math.inf:
            raise CommandError("--paged-weights is a size in GiB. Give 0 or more.")
    if options.json and options.from_json:
        raise CommandError("--from-json measures nothing for --json to write. Leave one of them out.")
    picture = options.plot or (DEFAULT_PICTURE if options.from_json else None)
    if picture and options.table in ("starts", "quality"):
        raise CommandError(f"The {options.table} table has no chart. Leave out --plot and --from-json.")
    for file in (options.json, picture):
        if file and not file.resolve().parent.is_dir():
            raise CommandError(f"The folder of {file} does not exist. Create it first.")
    if picture:
        plot.check_ready(picture)
    if options.table == "sparse":
        return _run_sparse(options, picture)
    if options.from_json:
        chart = _saved(options.from_json, options.table)
    else:
        chart = plot.chart_of(_measured(options), options.table)
    if picture:
        plot.draw(chart, picture)
        print(f"\nThe chart is in {picture}.")
    return 0


def _run_sparse(options: argparse.Namespace, chart: Path | None) -> int:
    if options.from_json:
        raise CommandError("The sparse table is drawn as it is measured. Leave out --from-json.")
    figures = _measured(options)
    if chart:
        sparse.draw(figures["sparse"], figures["device"], chart)
        print(f"\nThe chart is in {chart}.")
    return 0


def _check_workflows(options: argparse.Namespace) -> None:
    if options.table != "workflows":
        if options.quick or options.depth is not None:
            raise CommandError("--quick and --depth are for the workflows. Add --table workflows, or leave them out.")
        return
    if options.depth is not None and not 0 < options.depth <= 1:
        raise CommandError("--depth is a share of a model's blocks. Give more than 0 and at most 1, such as 0.25.")
    if options.vram:
        raise CommandError("Each workflow has its own memory. Leave out --vram, or use --table steps.")
    if unknown := [model for model in options.models or () if model not in templates.TEMPLATES]:
        raise CommandError(f"No workflow uses {unknown[0]}. Use any of: {', '.join(templates.TEMPLATES)}.")
    if not (torch.cuda.is_available() or options.models or options.from_json):
        raise CommandError("The workflows are full-size models, and there is no GPU. Use --table steps.")


def _saved(file: Path, table: str) -> plot.Chart:
    try:
        return plot.chart_of(json.loads(file.read_bytes()), table)
    except OSError as error:
        raise CommandError(f"{file} cannot be read ({error.strerror}). Check the name.") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CommandError(f"{file} holds no benchmark. Name a file that `sagepatch bench --json` wrote.") from error


def _measured(options: argparse.Namespace) -> dict[str, Any]:
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    on_gpu = device.type == "cuda"
    figures: dict[str, Any] = {"device": describe_device(device)}
    print(figures["device"] + ("" if on_gpu else ". There is no GPU, so small sizes are the default."), flush=True)
    rows = _rows(options, device)
    if options.paged_weights is not None:
        figures["paged_weights"] = options.paged_weights
        print(
            f"Where dynamic VRAM is on, it keeps at most {options.paged_weights:g} GiB of weights on the card. "
            "TorchCompileModel turns it off."
        )
        rows = {name: [*patches, paged_weights_node(options.paged_weights)] for name, patches in rows.items()}
    models = options.models or (["flux", "wan"] if on_gpu else ["small-wan"])
    count, vram = options.steps or DEFAULT_STEPS, options.vram or "full"
    try:
        if options.table in ("attention", "both"):
            cases = options.cases or (attention.REAL_CASES if on_gpu else ["small"])
            trained = dinov2_activations() if options.dinov2 else None
            figures["attention"] = attention.measure(cases, trained, device)
            print(attention.as_text(figures["attention"]), flush=True)
        if options.table == "starts":
            figures["starts"], named = [], {name: rows[name] for name in options.rows or rows}
            for model in models:
                figures["starts"].append(starts.measure(model, named, count, vram, options.cold))
                print(starts.as_text(figures["starts"][-1]), flush=True)
        if options.table in ("steps", "both"):
            figures["steps"] = []
            for model in models:
                figures["steps"].append(steps.measure(steps.Job(model, count, VRAM[vram]), rows, options.rounds))
                print(steps.as_text(figures["steps"][-1]), flush=True)
        if options.table == "workflows":
            figures["steps"] = []
            depth = options.depth or (templates.QUICK_DEPTH if options.quick else 1.0)
            most_steps = options.steps or (templates.QUICK_STEPS if options.quick else None)
            for model in options.models or templates.TEMPLATES:
                template = templates.TEMPLATES[model]
                job = template.job(model, depth, most_steps)
                figures["steps"].append(steps.measure(job, template.rows_among(rows), options.rounds))
                print(steps.as_text(figures["steps"][-1]), flush=True)
            print(templates.overview(figures["steps"]))
        if options.table == "quality":
            figures["quality"] = quality.measure(rows, options.seeds, options.steps or painting.STEPS)
            print(quality.as_text(figures["quality"]))
        if options.table == "sparse":
            figures["sparse"] = sparse.measure(options.picture, device)
            print(sparse.as_text(figures["sparse"]))
    finally:
        if options.json:
            options.json.write_text(json.dumps(figures, indent=1), encoding="utf-8")
    return figures


def _rows(options: argparse.Namespace, device: torch.device) -> Rows:
    if options.table == "workflows":
        return chosen_rows(options.rows, device, templates.QUICK_ROWS if options.quick else templates.ROWS)
    if options.table == "quality" and not options.rows:
        return quality.default_rows(device)
    return chosen_rows(options.rows, device)
