"""The benchmark's third table: the first step of the first prompt, each row in a ComfyUI that has just started."""

import time
from typing import Any

from .bench_steps import Rows, fresh_server
from .errors import CommandError
from .server import Server, Workflow
from .tables import table
from .workflows import sampling_workflow


def measure(model: str, rows: Rows, steps: int, vram: str) -> dict[str, Any]:
    figures, failures = {}, {}
    for name, patches in rows.items():
        with fresh_server(vram) as server:
            try:
                figures[name] = _first_prompt(server, sampling_workflow(model, patches, steps))
            except CommandError as error:
                failures[name] = str(error).splitlines()[0]
    return {"model": model, "steps": steps, "rows": figures, "failures": failures}


def _first_prompt(server: Server, workflow: Workflow) -> dict[str, Any]:
    queued = time.perf_counter()
    outcome = server.run(workflow)
    return {
        "first_step_seconds": outcome.step_ms[0] / 1000,
        "prompt_seconds": time.perf_counter() - queued,
        "last_step_ms": outcome.step_ms[-1],
        "attention": outcome.attention,
        "compile": outcome.compile,
    }


def as_text(figures: dict[str, Any]) -> str:
    rows = [
        [name, f"{row['first_step_seconds']:.1f}", f"{row['prompt_seconds']:.1f}", f"{row['last_step_ms']:.1f}"]
        for name, row in figures["rows"].items()
    ]
    title = f"\nThe first prompt of {figures['model']}, {figures['steps']} steps, with the caches as they are"
    failures = [f"{name} failed: {reason}" for name, reason in figures["failures"].items()]
    return "\n\n".join([title, table(["row", "first step, s", "whole prompt, s", "last step, ms"], rows), *failures])
