"""What is known during one sampling run. It lives behind the op, so it costs no guard and no recompile."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from ..runtime.errors import NOT_FINITE, NonFiniteError, describe, is_gpu_fault
from . import crashes, repair
from .alarms import Alarms
from .backends.base import Backend, Candidate
from .call import Call
from .precision import Precision
from .report import Report
from .request import Request

Output = TypeVar("Output")
Context = Callable[[], contextlib.AbstractContextManager[object]]
NO_BLOCK = -1


@dataclass(slots=True)
class Layer:
    """One place in the model that calls attention, with one shape."""

    name: str
    number: int
    first_step: int | None
    calls: int = 0
    verified: bool = False  # Has its present kernel passed its latest check?
    demoted_to: Candidate | None = None
    head_groups: int = 1  # More after running out of memory.
    repairer: repair.Repairer | None = None
    fault_without_inputs: str | None = None  # Of a call that had freed them, until the model call's repeat gets here.
    backend: str = ""  # The one that its repairer watches.
    checked_rows: int = 0  # In each check.

    @property
    def turn(self) -> int:
        """Grows with each call, and differs among the layers."""
        return self.calls + self.number

    def start_over(self) -> None:
        self.repairer, self.verified = None, False

    def forget_unsound_input(self) -> None:
        """Before a call is run again: the first time it may have been fed NaN that has since been cured."""
        if self.repairer and (verdict := self.repairer.unread_verdict()) and verdict.beyond_repair:
            self.start_over()


class Run:
    """The layers, flags and report of one run. Threads may share it, each on its own device."""

    def __init__(
        self, checks: bool = True, irregular: Context = contextlib.nullcontext, checking_ms: float = 0.0
    ) -> None:
        """`irregular` surrounds measuring and checking, which allocate as no other step does.

        A kernel that has to be checked is chosen only if it gains more than `checking_ms` a call.
        """
        self.checks, self.irregular, self.checking_ms = checks, irregular, checking_ms
        self.report = Report()
        self.exact_was_not_finite = False
        self.backends_used: set[tuple[Backend, torch.device]] = set()
        self._layers: dict[tuple[object, ...], Layer] = {}
        self._alarms: dict[torch.device, Alarms] = {}

    def layer(self, step: int | None, block: int, position: int, *kind: object) -> Layer:
        key = (block, position, *kind)
        if key not in self._layers:
            name = f"call {position + 1}" if block == NO_BLOCK else f"block {block}, call {position + 1}"
            self._layers[key] = Layer(name, len(self._layers), step)
        return self._layers[key]

    def alarms(self, device: torch.device) -> Alarms:
        if device not in self._alarms:
            with self.irregular():
                self._alarms[device] = Alarms(device)
        return self._alarms[device]

    def equip(self, layer: Layer, backend: Backend, call: Call, precision: str) -> repair.Repairer | None:
        """Gives the layer a repairer, unless Python has to wait for its checks and redo its calls."""
        if layer.repairer is None and repair.may_take(call):
            started, is_trial = time.perf_counter(), repair.is_untried(call)
            with self.irregular():
                layer.repairer = repair.new_repairer(call, Precision[precision].bound(call.q.dtype))
            layer.backend = backend.name
            if is_trial:
                self.report.add_preparation(compiling=time.perf_counter() - started)
        return layer.repairer

    def judge(self, layer: Layer, error: float, bound: float) -> str | None:
        """Records a comparison of finite results, and returns the fault if there is one."""
        layer.verified = error <= bound
        self.report.add_check(layer.checked_rows, error if layer.verified else 0.0)
        return None if layer.verified else f"was more than {bound * 100:g}% off"

    def take_earlier_fault(self, layer: Layer) -> str | None:
        """Why the layer's latest call failed, if Python could not redo it then and the layer's kernel is to blame."""
        if fault := layer.fault_without_inputs:
            layer.fault_without_inputs = None
            return fault
        if (repairer := layer.repairer) is None or (verdict := repairer.take_verdict()) is None:
            return None
        if verdict.beyond_repair:
            self.exact_was_not_finite = True
            layer.start_over()
            return None
        if not verdict.was_finite:
            return NOT_FINITE
        return None if verdict.error is None else self.judge(layer, verdict.error, repairer.bound)

    def finish(self) -> None:
        """Reads what is still unread: each layer's last verdict, and the flags of torch's own kernels."""
        for layer in self._layers.values():
            if layer.repairer and (fault := self.take_earlier_fault(layer)):
                self.report.add_redo(layer.backend, fault, "exact attention", layer.name)
        for alarms in self._alarms.values():
            alarms.wait_for_work_so_far()
            self.exact_was_not_finite |= alarms.any_set()

    def remember_crash(self, error: BaseException) -> None:
        """A GPU fault surfaces at some later call, so every kernel that ran but torch's own is suspect."""
        if is_gpu_fault(error):
            for backend, device in self.backends_used:
                crashes.suspect(backend, device, f"the GPU crashed in a run that used it ({describe(error)})")


@dataclass
class ModelCall:
    """One pass through a model, on one thread."""

    run: Run
    request: Request = field(default_factory=Request)
    exact_blocks: frozenset[int] = frozenset()
    exact_keys: frozenset[int] = frozenset()  # Calls with one of these key counts stay exact.
    step: int | None = None  # Shared by the calls of one sampling step, such as the halves of guidance.
    repeatable: bool = True
    # A cache inside the model would keep a failed call's result and skip it in a repeat. Asked only for long calls.
    may_hold_a_cache: Callable[[], bool] = lambda: True
    block: int = NO_BLOCK
    position: int = 0
    # True while someone will read the flags and verdicts later. Otherwise each output is looked at at once.
    deferring: bool = False
    rehearsing: bool = False
    served: int = 0
    unread: set[torch.device] = field(default_factory=set)

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        """Attention calls on this thread belong to it while the context lasts."""
        previous, _current.call = _current.call, self
        try:
            yield
        finally:
            _current.call = previous

    def enter_block(self, block: int) -> None:
        self.block, self.position = block, 0

    def guarded(self, compute: Callable[[], Output]) -> Output:
        """Runs `compute`, and again with care if an attention call raised its flag and the GPU could not redo it."""
        # Once exact attention was not finite it will be again, and repeating would double the cost of every step.
        if self.run.exact_was_not_finite or not self.repeatable:
            return compute()
        if self.deferring and self._raised_alarms():  # Before this part began, so an outer guard must repeat it all.
            return compute()
        was_deferring, start, served_at_start = self.deferring, (self.block, self.position), self.served
        try:
            self.deferring = True
            output = compute()
            raised = self._raised_alarms()
            self.unread.clear()
            if not raised:
                return output
            del output
            for alarms in raised:
                alarms.clear()
            self.deferring, (self.block, self.position), served_before = False, start, self.served
            self.run.report.repeated_model_calls += 1
            output = compute()
            if self.served - served_before < served_before - served_at_start:
                raise NonFiniteError(
                    "Attention failed, and a step-caching node kept the damaged result, so SagePatch could not "
                    "redo it. Set precision to `exact`, or remove the caching node."
                )
            return output
        finally:
            self.deferring = was_deferring

    def _raised_alarms(self) -> list[Alarms]:
        return [alarms for alarms in map(self.run.alarms, self.unread) if alarms.any_set()]


class _PerThread(threading.local):
    call: ModelCall | None = None


_current = _PerThread()


def current_model_call() -> ModelCall | None:
    return _current.call


def rehearsal() -> contextlib.AbstractContextManager[object]:
    """Marks this point of a model call. Inside the context, calls from here on run again as they did, uncounted.

    Their output may be kept, so it is still watched for NaN.
    """
    call = _current.call
    return contextlib.nullcontext() if call is None else replace(call, rehearsing=True).as_current()


def retry() -> contextlib.AbstractContextManager[object]:
    """Marks this point of a model call. Entering the context goes back to it, and calls are checked as new ones."""
    call = _current.call
    return contextlib.nullcontext() if call is None else _back_at(call, call.block, call.position, call.served)


@contextlib.contextmanager
def _back_at(call: ModelCall, block: int, position: int, served: int) -> Iterator[None]:
    call.block, call.position, call.served = block, position, served
    yield


@contextlib.contextmanager
def recording(checks: bool = True) -> Iterator[Report]:
    """Collects a report of the `attend` calls inside."""
    run = Run(checks)
    with ModelCall(run).as_current():
        yield run.report
