"""The benchmark's second table: whole sampling steps through a real ComfyUI server, interleaved."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch

from ...attention.backends import BACKENDS
from ..errors import CommandError
from ..harness.server import Outcome
from ..harness.workflows import Node, attention_node, compile_node, sampling_workflow, trial_attention_node
from .servers import VRAM, fresh_server
from .tables import table

MODELS = ("flux", "wan", "wan-14b", "sdxl", "flux-fp8-lora", "demo-wan", "small-flux", "small-wan", "small-sd")
HOSTS_COMPILE = "TorchCompileModel"
Rows = dict[str, list[Node]]


def chosen_rows(names: Sequence[str] | None, device: torch.device) -> Rows:
    """Stock is always there, and first."""
    rows: Rows = {
        "stock": [],
        "compile": [compile_node()],
        "auto+compile": [attention_node(), compile_node()],
        "unchecked+compile": [trial_attention_node("unchecked"), compile_node()],
        "auto": [attention_node()],
    }
    for name, backend in BACKENDS.items():
        if backend.automatic and not backend.problems(device):
            patch = attention_node(backend=name, precision="fast" if name == "sage3" else "balanced")
            rows |= {name: [patch], f"{name}+compile": [patch, compile_node()]}
    if "sage" in rows:
        rows["host-sage"] = [trial_attention_node("host_sage")]
    rows["attention-zeroed"] = [trial_attention_node("zeroed")]
    rows[HOSTS_COMPILE] = [(HOSTS_COMPILE, {"backend": "inductor"})]
    if unknown := [name for name in names or () if name not in rows]:
        raise CommandError(f"This machine has no row {unknown[0]!r}. Use any of: {', '.join(rows)}.")
    return rows if names is None else {name: rows[name] for name in ("stock", *names)}


def measure(model: str, rows: Rows, steps: int, rounds: int, vram: str) -> dict[str, Any]:
    outcomes: dict[str, list[Outcome]] = {name: [] for name in rows}
    failures: dict[str, str] = {}
    log, groups = "", _sharing_a_server(rows, vram)
    for together in groups:
        with fresh_server(vram) as server:
            for round_number in range(rounds + 1):  # The first compiles and measures, and needs few steps.
                names = [name for name in together if name not in failures]
                if round_number and round_number % 2 == 0:  # A card slows as it warms.
                    names.reverse()
                for name in names:
                    try:
                        workflow = sampling_workflow(model, rows[name], steps if round_number else 2)
                        outcomes[name].append(server.run(workflow))
                    except CommandError as error:
                        if name == "stock":
                            raise
                        failures[name] = str(error).splitlines()[0]
            log += server.log()
    return {
        "model": model,
        "steps": steps,
        "gigabytes": VRAM[vram],
        "run_apart": [name for together in groups[1:] for name in together],
        "dynamic_vram": "prepared for dynamic VRAM" in log,
        "kitchen_cuda": "comfy_kitchen backend cuda: {'available': True, 'disabled': False" in log,
        "rows": {name: _figures(runs, outcomes["stock"]) for name, runs in outcomes.items() if name not in failures},
        "failures": failures,
    }


def _sharing_a_server(rows: Rows, vram: str) -> list[list[str]]:
    """Under dynamic VRAM the host's node loads a second copy of the model, which would crowd the other rows."""
    if vram == "full" or HOSTS_COMPILE not in rows:
        return [list(rows)]
    return [[name for name in rows if name != HOSTS_COMPILE], [HOSTS_COMPILE]]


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
    limit = f" in {figures['gigabytes']} GB" if figures["gigabytes"] else ""
    title = (
        f"\nOne step of {figures['model']} with random weights; {figures['steps']} steps a run, "
        f"{'dynamic VRAM' if figures['dynamic_vram'] else 'weights fully loaded'}{limit}, "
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
    return ", ".join(parts)
