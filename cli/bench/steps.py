"""Whole sampling steps through a real ComfyUI server, with the rows interleaved."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import CommandError
from ..harness.server import Outcome, Workflow
from ..harness.workflows import Node, sampling_workflow
from ..instruments.architectures import ARCHITECTURES
from .rows import HOSTS_COMPILE, Rows
from .servers import Vram, fresh_server
from .tables import table

MODELS = tuple(ARCHITECTURES)


@dataclass(frozen=True)
class Job:
    """What each row of a table samples."""

    model: str
    steps: int
    vram: Vram
    sampler: Mapping[str, Any] = field(default_factory=dict)  # More of KSampler's inputs.
    depth: float = 1.0  # The share of its blocks that the model keeps.

    def workflow(self, patches: Sequence[Node], steps: int) -> Workflow:
        loader = "SagePatchRandomModel", {"name": self.model, "depth": self.depth}
        return sampling_workflow(self.model, patches, steps, loader=loader, **self.sampler)


def measure(job: Job, rows: Rows, rounds: int) -> dict[str, Any]:
    outcomes: dict[str, list[Outcome]] = {name: [] for name in rows}
    failures: dict[str, str] = {}
    log, groups = "", _sharing_a_server(rows, job.vram)
    for together in groups:
        with fresh_server(job.vram) as server:
            for round_number in range(rounds + 1):  # The first compiles and measures, and needs few steps.
                names = [name for name in together if name not in failures]
                if round_number and round_number % 2 == 0:  # A card slows as it warms.
                    names.reverse()
                for name in names:
                    try:
                        outcomes[name].append(server.run(job.workflow(rows[name], job.steps if round_number else 2)))
                    except CommandError as error:
                        if name == "stock":
                            raise
                        failures[name] = str(error).splitlines()[0]
            log += server.log()
    return {
        "model": job.model,
        "steps": job.steps,
        "depth": job.depth,
        "gigabytes": job.vram.gigabytes,
        "run_apart": [name for together in groups[1:] for name in together],
        "comfyui": "".join(re.findall(r"ComfyUI version: ([\d.]+)", log)[:1]),
        "dynamic_vram": "prepared for dynamic VRAM" in log,
        "kitchen_cuda": "comfy_kitchen backend cuda: {'available': True, 'disabled': False" in log,
        "rows": {name: _figures(runs, outcomes["stock"]) for name, runs in outcomes.items() if name not in failures},
        "failures": failures,
    }


def _sharing_a_server(rows: Rows, vram: Vram) -> list[list[str]]:
    """Under dynamic VRAM the host's node loads a second copy of the model, which would crowd the other rows."""
    apart = [name for name in rows if vram.dynamic and HOSTS_COMPILE in rows[name]]
    return [[name for name in rows if name not in apart], *([name] for name in apart)]


def _figures(runs: list[Outcome], stock: list[Outcome]) -> dict[str, Any]:
    def step_ms(outcomes: list[Outcome]) -> float:
        return statistics.median(ms for outcome in outcomes[1:] for ms in outcome.step_ms[1:])

    first, last = runs[0], runs[-1]
    return {
        "step_ms": step_ms(runs),
        "speed_up": step_ms(stock) / step_ms(runs),
        "run_ms": statistics.median(sum(outcome.step_ms) for outcome in runs[1:]),
        "first_step_seconds": first.step_ms[0] / 1000,
        "error": last.error_against(stock[-1]),
        "repeats_exactly": all(torch.equal(outcome.latent, last.latent) for outcome in runs[1:]),
        "error_between_runs": max(outcome.error_against(last) for outcome in runs[1:]),
        "peak_bytes": last.peak_bytes,
        "paged_bytes": last.paged_bytes,
        "first_run": {"attention": first.attention, "compile": first.compile, "peak_bytes": first.peak_bytes},
        "last_run": {"attention": last.attention, "compile": last.compile},
    }


def as_text(figures: dict[str, Any]) -> str:
    rows = [
        [
            name,
            f"{row['step_ms']:.1f}",
            f"{row['speed_up']:.2f}x",
            f"{row['error']:.2%}",
            f"{row['run_ms']:.0f}",
            f"{row['first_step_seconds']:.1f}",
            *(
                f"{size / 2**30:.2f}"
                for size in (row["peak_bytes"], row["first_run"]["peak_bytes"], row["paged_bytes"])
            ),
            served_by(row["last_run"]),
        ]
        for name, row in figures["rows"].items()
    ]
    limit = f" in {figures['gigabytes']:g} GB" if figures["gigabytes"] else ""
    blocks = f" and {figures['depth']:.0%} of its blocks" if figures["depth"] < 1 else ""
    title = (
        f"\nOne step of {figures['model']} with random weights{blocks}; {figures['steps']} steps a run, "
        f"{'dynamic VRAM' if figures['dynamic_vram'] else 'weights fully loaded'}{limit}, "
        f"ComfyUI {figures['comfyui']}, "
        f"Comfy Kitchen {'with' if figures['kitchen_cuda'] else 'without'} its CUDA kernels"
    )
    header = ["row", "ms a step", "over stock", "latent error", "ms a run", "first step, s"]
    header += ["peak GiB", "in the first run", "paged weights", "served by"]
    failures = [f"{name} failed: {reason}" for name, reason in figures["failures"].items()]
    scatter = [
        f"Two runs of {name} differ by {row['error_between_runs']:.2%}."
        for name, row in figures["rows"].items()
        if not row["repeats_exactly"]
    ]
    apart = [
        f"{name} ran last, on a server of its own, so its first step includes that server's warming up."
        for name in figures.get("run_apart", ())
    ]
    return "\n\n".join([title, table(header, rows), *apart, *scatter, *failures])


def served_by(reports: dict[str, Any]) -> str:
    parts = [f"{backend} {calls}" for backend, calls in reports["attention"].get("calls", {}).items()]
    if uncompiled := reports["compile"].get("eager_calls"):
        parts.append(f"{uncompiled} blocks uncompiled")
    parts += [f"{kind} stepped aside" for kind in ("attention", "compile") if reports[kind].get("stepped_aside")]
    return ", ".join(parts)
