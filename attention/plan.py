"""The plan: for each class of call, how fast each kernel is on this GPU. From memory, else disk, else measured now.

It holds speeds alone. What checking finds is never stored, so one model's data cannot change another's result.
"""

import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..runtime import storage
from ..runtime.environment import describe_device
from ..runtime.errors import as_fault, describe, is_gpu_fault
from ..runtime.timing import Pace, time_undisturbed
from . import crashes
from .backends.base import Candidate
from .call import Call
from .handover import run_candidate
from .report import Report
from .request import Request

FORMAT = 2
NEAR_TIE = 1.015
# Wan 1.3B at 480p just fits: 19 ms a call with SDPA on an H100. Fewer heads would leave a large GPU's last wave
# half empty, and rank the kernels wrongly.
MOST_OPERATIONS = 7e12
MOST_QUERY_ELEMENTS = 2**26
ROUNDS, SECONDS, HOPELESS = 9, 2.0, 1.3

_in_memory: dict[Path, dict[str, float]] = {}
# Entries in which a kernel failed, and whether each was dropped before. A lasting fault must not slow every run.
_unfinished: dict[Path, bool] = {}


def call_class(call: Call, request: Request) -> str:
    """Sizes count in steps of √2. Memory order counts, because some kernels then need a copy of their output."""
    queries, keys, slices = (round(2 * math.log2(size)) for size in (call.queries, call.keys, call.batch * call.heads))
    order = "NHD" if call.q.stride(1) >= call.q.stride(2) else "HND"
    return f"{call.features} q{queries} k{keys} h{slices} {order} {request.layout} {request.permute_fix}"


def milliseconds(
    candidates: list[Candidate], call: Call, request: Request, admit: Callable[[Candidate], bool], report: Report
) -> dict[str, float]:
    """For the whole call, by kernel name. Without those that could not be timed, and empty if there is no choice."""
    if len(candidates) < 2:
        return {}
    capped = _capped(call)
    key = {
        "format": FORMAT,
        "device": describe_device(call.device),
        "class": call_class(call, request),
        "builds": {candidate.name: candidate.backend.build() for candidate in candidates},
    }
    # A file for each entry: processes that share the folder never overwrite each other's measurements.
    path = storage.cache_folder() / "plans" / f"{storage.digest(key)}.json"
    pace = Pace(call.device)
    times = _in_memory.get(path) or _stored(path, key, candidates, admit, pace)
    if not times:
        times, complete = _measure(candidates, capped, request, admit, report)
        if complete:
            barred = [candidate.name for candidate in candidates if not admit(candidate)]
            storage.write_json(path, {"key": key, "milliseconds": times, "barred": barred, "pace": pace.to_store()})
        else:
            _unfinished.setdefault(path, False)
    _in_memory[path] = times
    return {name: ms * call.operations / capped.operations for name, ms in times.items()}


def has_unfinished() -> bool:
    return bool(_unfinished)


def drop_unfinished() -> bool:
    """Each is measured once more in this process. True if there was any."""
    due = [path for path, dropped in _unfinished.items() if not dropped]
    for path in due:
        _unfinished[path] = True
        _in_memory.pop(path, None)
    return bool(due)


def forget() -> None:
    _in_memory.clear()
    _unfinished.clear()


def _stored(
    path: Path,
    key: dict[str, Any],
    candidates: list[Candidate],
    admit: Callable[[Candidate], bool],
    pace: Pace,
) -> dict[str, float]:
    entry = storage.read_json(path)
    times, barred = entry.get("milliseconds"), entry.get("barred")
    if entry.get("key") != key or not isinstance(times, dict) or not isinstance(barred, list):
        return {}
    # A kernel that failed its trial then may have been cured since, as by the installer.
    if any(candidate.name in barred and admit(candidate) for candidate in candidates):
        return {}
    sound = all(name in key["builds"] and isinstance(ms, float) and 0 < ms < math.inf for name, ms in times.items())
    return times if sound and not pace.was_busy(entry.get("pace")) else {}


def by_speed(candidates: list[Candidate], times: dict[str, float], call: Call) -> list[Candidate]:
    """Fastest first, a near tie going to the more exact. Kernels that could not be timed come last."""

    def ms(candidate: Candidate) -> float:
        return times.get(candidate.name, math.inf)

    remaining, order = sorted(candidates, key=ms), []
    while remaining:
        tied = [candidate for candidate in remaining if ms(candidate) <= ms(remaining[0]) * NEAR_TIE]
        order.append(min(tied, key=lambda candidate: candidate.backend.grade(call.device)))
        remaining.remove(order[-1])
    return order


def _capped(call: Call) -> Call:
    """Views of the real tensors, so measuring never needs more memory than the call itself.

    Heads go first, since fewer queries would overweight the cost of quantising K and V.
    """

    def that_fit(count: int, part: Call) -> int:
        excess = max(1, part.operations / MOST_OPERATIONS, part.q.numel() / MOST_QUERY_ELEMENTS)
        return max(1, int(count / excess))

    call = call.batch_part(slice(that_fit(call.batch, call)))
    _, call = next(call.head_groups(math.ceil(call.kv_heads / that_fit(call.kv_heads, call))))
    if call.causal:  # Its first queries would see almost no keys.
        return call
    return call.first_queries(that_fit(call.queries, call))


def _measure(
    candidates: list[Candidate], call: Call, request: Request, admit: Callable[[Candidate], bool], report: Report
) -> tuple[dict[str, float], bool]:
    """The times, and whether they are worth keeping: a kernel's failure may pass, as a shortage of memory does."""
    started, complete = time.perf_counter(), True
    runs: dict[str, Callable[[], object]] = {}
    for candidate in filter(admit, candidates):
        run = functools.partial(run_candidate, candidate, call, request)
        try:
            # A small trial can pass where real sizes crash.
            with crashes.watched(candidate.backend, call.device, (candidate.name, call_class(call, request))):
                run()
                if call.q.is_cuda:
                    torch.cuda.synchronize(call.device)
            runs[candidate.name] = run
        except Exception as error:
            if is_gpu_fault(error):
                raise
            complete = False
            report.add_note(_not_timed(candidate.name, error))
    warmed = time.perf_counter()
    try:
        times = time_undisturbed(runs, call.device, ROUNDS, SECONDS, HOPELESS) if runs else {}
    except Exception as error:
        if is_gpu_fault(error):
            for backend in {candidate.backend for candidate in candidates if candidate.name in runs}:
                crashes.suspect(backend, call.device, f"the GPU crashed while it was timed ({describe(error)})")
            raise
        times, complete = {}, False
        report.add_note(_not_timed("A kernel", error))
    report.compiling_seconds += warmed - started
    report.measuring_seconds += time.perf_counter() - warmed
    return times, complete


def _not_timed(kernel: str, error: Exception) -> str:
    return f"{kernel} {as_fault(error)} while it was timed, so a slower one may have served. A restart times it again."
