"""The benchmark's third table: the first step of the first prompt, each row in a ComfyUI that has just started."""

import contextlib
import time
from typing import Any

from ..errors import CommandError
from ..harness.server import Outcome, Server, Workflow
from ..harness.workflows import sampling_workflow
from .rows import Rows
from .servers import VRAM, empty_caches, fresh_server
from .steps import served_by
from .tables import table

Start = tuple[Outcome, float]  # With the seconds of the whole prompt.


def measure(model: str, rows: Rows, steps: int, vram: str, cold: bool = False) -> dict[str, Any]:
    """With `cold` each row starts twice in caches of its own, which are empty at first."""
    starts: dict[str, Start] = {}
    failures = {}
    for name, patches in rows.items():
        with empty_caches() if cold else contextlib.nullcontext() as caches:
            for label in [name, f"{name}, restarted"] if cold else [name]:
                with fresh_server(VRAM[vram], caches) as server:
                    try:
                        starts[label] = _first_prompt(server, sampling_workflow(model, patches, steps))
                    except CommandError as error:
                        failures[label] = str(error).splitlines()[0]
    stock = starts["stock"][0] if "stock" in starts else None
    figures = {label: _figures(*start, stock) for label, start in starts.items()}
    return {"model": model, "steps": steps, "vram": vram, "cold": cold, "rows": figures, "failures": failures}


def _first_prompt(server: Server, workflow: Workflow) -> Start:
    queued = time.perf_counter()
    return server.run(workflow), time.perf_counter() - queued


def _figures(outcome: Outcome, prompt_seconds: float, stock: Outcome | None) -> dict[str, Any]:
    return {
        "first_step_seconds": outcome.step_ms[0] / 1000,
        "prompt_seconds": prompt_seconds,
        "last_step_ms": outcome.step_ms[-1],
        "error": None if stock is None else outcome.error_against(stock),
        "attention": outcome.attention,
        "compile": outcome.compile,
    }


def as_text(figures: dict[str, Any]) -> str:
    rows = [
        [
            name,
            *(f"{row[key]:.1f}" for key in ("first_step_seconds", "prompt_seconds", "last_step_ms")),
            "needs the row stock" if row["error"] is None else f"{row['error']:.2%}",
            served_by(row),
        ]
        for name, row in figures["rows"].items()
    ]
    caches = "each row with empty caches, then restarted" if figures["cold"] else "with the caches as they are"
    title = f"\nThe first prompt of {figures['model']}, {figures['steps']} steps, VRAM {figures['vram']}, {caches}"
    header = ["row", "first step, s", "whole prompt, s", "last step, ms", "latent error", "served by"]
    failures = [f"{name} failed: {reason}" for name, reason in figures["failures"].items()]
    return "\n\n".join([title, table(header, rows), *failures])
