"""How close pictures stay to stock's: the demo's trained model, by PSNR, over many seeds."""

import itertools
import statistics
from collections import Counter
from typing import Any

import torch

from ...attention.backends import BACKENDS
from ..demo.model import PROMPTS, psnr
from ..demo.painting import paint, require_weights
from ..errors import CommandError
from ..harness.server import Outcome
from ..harness.workflows import attention_node, compile_node, keep_node
from .rows import Rows, available_rows
from .servers import VRAM, fresh_server
from .steps import served_by
from .tables import table

# Our least exact kernel that each precision admits. They are named, as on so small a model `auto` keeps torch's own.
KERNELS = {"exact": "native", "high": "triton_int8", "balanced": "triton_fp8", "fast": "triton_sparse"}
EQUAL = 100.0  # Decibels for equal pictures, as JSON has no infinity.
OTHER_ROWS = ("auto+compile", "host-sage", "host-kitchen", "host-spark", "attention-zeroed")


def default_rows(device: torch.device) -> Rows:
    rows = available_rows(device)
    by_precision = {
        f"{precision}: {kernel}+compile": [attention_node(backend=kernel, precision=precision), compile_node()]
        for precision, kernel in KERNELS.items()
        if not BACKENDS[kernel].problems(device)
    }
    return by_precision | {name: rows[name] for name in OTHER_ROWS if name in rows}


def measure(rows: Rows, seeds: int, steps: int) -> dict[str, Any]:
    """The prompts take turns. Our nodes are kept at work, though they gain nothing on so small a model."""
    require_weights()
    pictures = list(zip(itertools.cycle(PROMPTS), range(seeds)))
    figures, failures = {}, {}
    with fresh_server(VRAM["dynamic"]) as server:
        stock = [paint(server, [], prompt, seed, steps) for prompt, seed in pictures]
        for name in (name for name in rows if name != "stock"):
            try:
                patches = [*rows[name], keep_node()]
                figures[name] = _figures([paint(server, patches, *picture, steps) for picture in pictures], stock)
            except CommandError as error:
                failures[name] = str(error).splitlines()[0]
    return {"seeds": seeds, "steps": steps, "rows": figures, "failures": failures}


def _figures(outcomes: list[Outcome], stock: list[Outcome]) -> dict[str, Any]:
    calls: Counter[str] = Counter()
    for outcome in outcomes:
        calls.update(outcome.attention.get("calls", {}))
    blocks = {key: sum(each.compile.get(key, 0) for each in outcomes) for key in ("compiled_calls", "eager_calls")}
    decibels = [min(psnr(ours.latent, its.latent), EQUAL) for ours, its in zip(outcomes, stock, strict=True)]
    return {"psnr": decibels, "attention": {"calls": dict(calls)}, "compile": blocks}


def as_text(figures: dict[str, Any]) -> str:
    rows = [
        [name, f"{statistics.fmean(row['psnr']):.1f}", f"{min(row['psnr']):.1f}", served_by(row)]
        for name, row in figures["rows"].items()
    ]
    title = f"\nPSNR against stock of the small trained Wan; {figures['seeds']} seeds, {figures['steps']} steps"
    failures = [f"{name} failed: {reason}" for name, reason in figures["failures"].items()]
    return "\n\n".join([title, table(["row", "mean, dB", "worst seed", "served by"], rows), *failures])
