"""Which kernels may serve a call, and in which order."""

import functools
import math
import threading
import time
from dataclasses import dataclass

import torch

from ..runtime.current import one_off
from ..runtime.errors import BackendUnavailableError, BadInputError
from . import admission, plan
from .backends import BACKENDS, NATIVE
from .backends.base import Backend, Candidate, interpreted, on_side_stream
from .call import Call
from .precision import Precision
from .report import Report, Served
from .request import Request, cannot_run, require

# Below this, quantising costs more than it saves, and centring K makes the error larger.
FEWEST_KEYS_TO_QUANTISE = 128
MOST_ROUTES = 4096
STOCK_ORDER = ("native/flash", "native/cudnn", "native/efficient", "native/default")  # ComfyUI takes the first.

# One thread measures at a time: two would disturb each other's times.
_lock = threading.RLock()
_routes: dict[tuple[object, ...], "Route"] = {}
_problems: dict[tuple[Backend, torch.device], list[str]] = {}
_trials: dict[tuple[Candidate, torch.device, str], str | None] = {}


@dataclass
class Route:
    """The answer for one exact shape and request."""

    first: Candidate
    label: str
    passed_over: dict[str, str]  # Backend to reason.
    milliseconds: dict[str, float]
    native: Candidate | None  # The fastest of torch's own kernels, if they were timed too.

    def kernel(self, native_lead_ms: float) -> Candidate:
        """The first, unless it gains no more than that over torch's own."""
        return self.first if self.native is None or not native_lead_ms or self._gain > native_lead_ms else self.native

    def served_by(self, candidate: Candidate) -> Served:
        stock_ms = next((self.milliseconds[name] for name in STOCK_ORDER if name in self.milliseconds), None)
        passed_over = tuple(self.passed_over.items())
        return Served(candidate.name, self.label, passed_over, self.milliseconds.get(candidate.name), stock_ms)

    @functools.cached_property
    def _gain(self) -> float:
        native_ms = self.milliseconds[self.native.name] if self.native else math.inf
        return native_ms - self.milliseconds.get(self.first.name, math.inf)


def route_for(call: Call, request: Request, report: Report) -> Route:
    mask = call.mask
    key = (
        request, call.q.shape, call.k.shape, call.v.shape[3], call.q.stride(), call.q.dtype, call.device,
        None if mask is None else (mask.shape, mask.dtype), call.scale > 0, call.causal, call.wants_lse,
        on_side_stream(call.device),
    )  # fmt: skip
    if (route := _routes.get(key)) is None:
        if capturing(call.device):
            raise BadInputError(
                "Attention cannot be measured while a CUDA graph is being captured. "
                "Run the same call once on a side stream before the capture."
            )
        with _lock, one_off():
            if len(_routes) >= MOST_ROUTES:
                _routes.clear()
            route = _routes[key] = _find_route(call, request, report)
    return route


def next_safer(failed: Candidate, call: Call, request: Request, report: Report) -> Candidate:
    """The fastest kernel of a better grade; after an exact one, torch's own."""
    with _lock, one_off():
        grade = failed.backend.grade(call.device)
        if grade is Precision.exact:
            return exact(call, request, report)
        return _automatic_route(call, request, Precision(grade - 1), report, {}).first


def exact(call: Call, request: Request, report: Report) -> Candidate:
    """The fastest of torch's own kernels."""
    return route_for(call, request._replace(backend="native"), report).first


def reference_for(sample: Call) -> Candidate:
    """For a few rows. Flash splits the keys among the GPU's cores, and neither plans for each shape as cuDNN does."""
    named = (Candidate(NATIVE, variant) for variant in NATIVE.variants(sample) if variant in ("flash", "efficient"))
    with _lock:
        return next((each for each in named if _objection(each, sample) is None), None) or last_resort(sample)


def retry_unfinished_plans() -> None:
    """Between runs, so that a kernel never changes in the middle of one."""
    with _lock:
        if plan.drop_unfinished():
            _routes.clear()


def try_out(request: Request, device: torch.device, dtype: torch.dtype) -> None:
    """Raises if the request cannot be met, or names a backend that fails even at the plainest call."""
    require(request, device)
    if request.backend in ("auto", NATIVE.name):
        return
    backend = BACKENDS[request.backend]
    dtypes = backend.limits_on(device).dtypes
    x = torch.empty(1, 128, 2, 128, device=device, dtype=dtype if dtype in dtypes else dtypes[0])
    plain, objections = Call(x, x, x, None, 1.0), []
    with _lock:
        for variant in backend.variants(plain):
            if (objection := _objection(Candidate(backend, variant), plain)) is None:
                return
            objections.append(objection)
    raise BackendUnavailableError(cannot_run(backend.name, objections[:1]))


def works(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    try:
        try_out(Request(name, Precision.fast.name), device, dtype)
    except (BackendUnavailableError, BadInputError):
        return False
    return True


def builds(request: Request, device: torch.device) -> dict[str, str]:
    """Of the backends that could serve the request on this device."""
    usable = (each for each in BACKENDS.values() if each.name == request.backend or _is_automatic(each, device))
    return {backend.name: backend.build() for backend in usable}


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def forget() -> None:
    """Drops what this process has learnt, as a restart would."""
    with _lock:
        for learnt in (_routes, _problems, _trials):
            learnt.clear()
        plan.forget()


def _find_route(call: Call, request: Request, report: Report) -> Route:
    require(request, call.device)
    passed_over: dict[str, str] = {}
    if request.backend != "auto":
        named = BACKENDS[request.backend]
        if refusals := named.refusals(call):
            passed_over[named.name] = "it " + " and ".join(refusals)
        elif route := _fastest([named], call, request, report, passed_over):
            return route
        else:
            try_out(request, call.device, call.q.dtype)
    return _automatic_route(call, request, Precision[request.precision], report, passed_over)


def _automatic_route(
    call: Call, request: Request, precision: Precision, report: Report, passed_over: dict[str, str]
) -> Route:
    if call.keys < FEWEST_KEYS_TO_QUANTISE:
        precision = Precision.exact
    backends = [backend for backend in BACKENDS.values() if _is_automatic(backend, call.device)]
    qualified = [each for each in backends if each.grade(call.device) <= precision and not each.refusals(call)]
    route = _fastest(qualified, call, request, report, passed_over)
    assert route is not None  # torch's last resort is always admitted.
    return route


def _is_automatic(backend: Backend, device: torch.device) -> bool:
    # Triton's interpreter is a thousand times slower than SDPA, and slow to time.
    if not backend.automatic or (backend.needs_gpu and interpreted(device)):
        return False
    if (backend, device) not in _problems:
        _problems[backend, device] = backend.problems(device)
    return not _problems[backend, device]


def _fastest(
    backends: list[Backend], call: Call, request: Request, report: Report, passed_over: dict[str, str]
) -> Route | None:
    general = last_resort(call)

    def admit(candidate: Candidate) -> bool:
        return candidate == general or _objection(candidate, call) is None

    candidates = [Candidate(backend, variant) for backend in backends for variant in backend.variants(call)]
    started = time.perf_counter()
    # SDPA only repeats a named kernel, and which one can change at a restart. On Hopper it is cuDNN, unless
    # ComfyUI's own attention ran first in the process.
    repeats = any(each.backend is NATIVE and each != general and admit(each) for each in reversed(candidates))
    report.compiling_seconds += time.perf_counter() - started
    rivals = [each for each in candidates if not (repeats and each == general)]
    times = plan.milliseconds(rivals, call, request, admit, report)
    started = time.perf_counter()
    ranked = plan.by_speed(candidates, times, call)
    first = next(filter(admit, ranked), None)
    native = next((each for each in ranked if each.backend is NATIVE and each.name in times and admit(each)), None)
    report.compiling_seconds += time.perf_counter() - started
    for candidate in candidates:
        if objection := _trials.get((candidate, call.device, call.features)):
            passed_over[candidate.name] = objection
    return None if first is None else Route(first, call.label, passed_over, times, native)


def _objection(candidate: Candidate, call: Call) -> str | None:
    key = (candidate, call.device, call.features)
    if key not in _trials:
        _trials[key] = admission.objection(candidate, call)
    return _trials[key]


def last_resort(call: Call) -> Candidate:
    return Candidate(NATIVE, NATIVE.variants(call)[-1])
