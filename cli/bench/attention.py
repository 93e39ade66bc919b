"""The benchmark's first table: one attention call, every installed kernel and `auto`, interleaved."""

import functools
import importlib.metadata
import os
import platform
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from ...attention import attend, recording
from ...attention.backends import BACKENDS
from ...attention.backends.base import Candidate
from ...attention.call import Call
from ...attention.checking import sampled_rows
from ...attention.handover import run_candidate
from ...attention.kernels.reference import reference_attention
from ...attention.precision import Precision
from ...attention.request import Request
from ...runtime.environment import describe_device
from ...runtime.errors import describe, is_gpu_fault
from ...runtime.timing import time_interleaved
from .tables import table

# (batch, queries, keys, heads, head size)
CASES = {
    "sdxl": (2, 4096, 4096, 10, 64),
    "flux-1024": (1, 4608, 4608, 24, 128),
    "flux-2048": (1, 16896, 16896, 24, 128),
    "wan-480p": (1, 32760, 32760, 12, 128),
    "wan-720p": (1, 75600, 75600, 40, 128),
    "wan-cross": (1, 32760, 512, 12, 128),
    "flux-2048-padded": (1, 16896, 16896, 24, 128),
    "750k-tokens": (1, 750000, 750000, 1, 128),
    "small": (1, 128, 256, 2, 64),
}
REAL_CASES = list(CASES)[:6]
PADDING = slice(100, 512)  # A short prompt among 512 text tokens, which come first.
UNMASKED = "auto without the mask"
ROUNDS, SECONDS = 15, 10.0
LIBRARIES = ("triton", "triton-windows", "comfy-kitchen", "sageattention")
INVITATION = "To help tune SagePatch for this card, paste the table into a new issue: 'Kernel speeds on my card'."
Figures = dict[str, dict[str, Any]]


@torch.inference_mode()
def measure(cases: Sequence[str], trained: Sequence[Tensor] | None, device: torch.device) -> dict[str, Any]:
    timed = {}
    for name in cases:
        try:
            timed[name] = _time_case(_random_call(name, device))
        except torch.OutOfMemoryError:
            print(f"{name} is left out: it does not fit this GPU's memory.")
    outliers = _random_call("flux-1024" if device.type == "cuda" else "small", device)
    for x in (outliers.q, outliers.k):
        x[..., :2] *= 8
    awkward = {"two Q and K channels 8x larger": outliers}
    if trained is not None:
        q, k, v = (x.to(device) for x in trained)
        awkward["DINOv2 layer 5"] = Call(q, k, v, None, q.shape[3] ** -0.5)
    errors = {name: _assess(_kernels(call), call) for name, call in awkward.items()}
    return {"setup": _setup(device), "cases": timed, "errors": errors}


@torch.inference_mode()
def short_table(backends: Container[str], device: torch.device) -> str:
    """For the doctor: the kernels of those backends at one size. It leaves the plans alone, so `auto` has no row."""
    case = "flux-1024" if device.type == "cuda" else "small"
    call = _random_call(case, device)
    figures = _assess(kernels := _kernels(call, backends), call)
    working = {name: kernel for name, kernel in kernels.items() if "error" in figures[name]}
    for name, ms in time_interleaved(working, device, ROUNDS, SECONDS).items():
        figures[name]["ms"] = ms
    return _kernel_table(_setup(device), {case: figures})


def _setup(device: torch.device) -> str:
    """All that somebody who reads a pasted table needs to know."""
    words = [describe_device(device), platform.system()]
    words += [f"{name} {found.version}" for name in LIBRARIES for found in importlib.metadata.distributions(name=name)]
    return ", ".join(dict.fromkeys(words + ["DISABLE_MMA_V3=1"] * (os.environ.get("DISABLE_MMA_V3") == "1")))


def _random_call(case: str, device: torch.device) -> Call:
    batch, queries, keys, heads, dim = CASES[case]
    normal = functools.partial(
        torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=torch.bfloat16
    )
    q, k, v = (normal(batch, tokens, heads, dim) for tokens in (queries, keys, keys))
    mask = None
    if case.endswith("-padded"):
        mask = torch.ones(1, 1, 1, keys, dtype=torch.bool, device=device)
        mask[..., PADDING] = False
    return Call(q, k, v, mask, dim**-0.5)


def _kernels(call: Call, backends: Container[str] = BACKENDS) -> dict[str, Callable[[], Any]]:
    def output(candidate: Candidate) -> Tensor:
        return run_candidate(candidate, call, Request())[0]

    named = [backend for name, backend in BACKENDS.items() if name in backends]
    usable = [b for b in named if b.automatic and not b.problems(call.device) and not b.refusals(call)]
    candidates = [Candidate(backend, variant) for backend in usable for variant in backend.variants(call)]
    return {candidate.name: functools.partial(output, candidate) for candidate in candidates}


def _time_case(call: Call) -> dict[str, Any]:
    kernels = _kernels(call)
    kernels["auto"] = functools.partial(attend, call.q, call.k, call.v, mask=call.mask)
    with recording(checks=False) as report:
        figures = _assess(kernels, call)
        working = {name: kernel for name, kernel in kernels.items() if "error" in figures[name]}
        unmasked = {} if call.mask is None else {UNMASKED: functools.partial(attend, call.q, call.k, call.v)}
        for warm_up in unmasked.values():
            warm_up()
        times = time_interleaved(working | unmasked, call.device, ROUNDS, SECONDS)
    for name in working:
        figures[name]["ms"] = times[name]
    admissible = [
        figures[name]["ms"]
        for name in working
        if name != "auto" and BACKENDS[name.partition("/")[0]].grade(call.device) <= Precision.balanced
    ]
    if "auto" in working:
        chosen = next(iter(report.calls))[0]
        figures["auto"].update(chose=chosen, measuring_seconds=report.measuring_seconds)
        for ratio, name in (("choice_over_fastest", chosen), ("over_fastest", "auto")):
            if name in times and admissible:
                figures["auto"][ratio] = times[name] / min(admissible)
        if unmasked:
            figures["auto"]["over_unmasked"] = times["auto"] / times[UNMASKED]
    return figures


def _assess(kernels: dict[str, Callable[[], Any]], call: Call) -> Figures:
    """Each kernel's error on sampled rows against float64, and its peak memory in sizes of Q."""
    rows = sampled_rows(call.queries, 0, call.device)
    exact, _ = reference_attention(call.q[:, rows], call.k, call.v, call.mask)
    figures: Figures = {}
    for name, kernel in kernels.items():
        try:
            figures[name] = {"error": float((kernel()[:, rows] - exact).norm() / exact.norm())}
            if call.q.is_cuda:
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
                kernel()
                figures[name]["peak_memory"] = (torch.cuda.max_memory_allocated() - before) / call.q.nbytes
        except Exception as error:
            if is_gpu_fault(error):
                raise
            figures[name] = {"failed": describe(error)}
    return figures


def as_text(figures: dict[str, Any]) -> str:
    cases, errors = figures["cases"], figures["errors"]
    names = list(dict.fromkeys(name for column in (*cases.values(), *errors.values()) for name in column))
    autos = [(case, column["auto"]) for case, column in cases.items() if "chose" in column["auto"]]
    failures = {f"{name}: {c[name]['failed']}" for c in cases.values() for name in c if "failed" in c[name]}
    return "\n\n".join(
        [
            "\n" + _kernel_table(figures["setup"], cases),
            table(
                ["case", "auto chose", "over the fastest", "with `attend`'s Python", "over no mask", "measuring took"],
                [[n, a["chose"], *_excesses(a), f"{a['measuring_seconds']:.1f} s"] for n, a in autos],
            ),
            table(["error", *errors], [[n, *(_cell(c.get(n)) for c in errors.values())] for n in names if n != "auto"]),
            *sorted(failures),
            INVITATION,
        ]
    )


def _kernel_table(setup: str, cases: dict[str, Figures]) -> str:
    names = dict.fromkeys(name for column in cases.values() for name in column)
    rows = [[name, *(_cell(column.get(name)) for column in cases.values())] for name in names]
    title = "One attention call in bf16: milliseconds, error against float64, peak memory in sizes of Q"
    return f"{title}\n{setup}\n\n{table(['kernel', *cases], rows)}"


def _excesses(auto: dict[str, Any]) -> list[str]:
    ratios = (auto.get(name) for name in ("choice_over_fastest", "over_fastest", "over_unmasked"))
    return ["" if ratio is None else f"{ratio - 1:+.1%}" for ratio in ratios]


def _cell(figures: dict[str, Any] | None) -> str:
    if figures is None or "failed" in figures:
        return "refused" if figures is None else "failed"
    if "ms" not in figures:
        return f"{figures['error']:.2%}"
    memory = f", {figures['peak_memory']:.1f}" if "peak_memory" in figures else ""
    return f"{figures['ms']:.4g}, {figures['error']:.2%}{memory}"
