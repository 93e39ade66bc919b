"""A site: one place in a model that calls attention, with one shape.

It is bound to a kernel once. If that fails, the call is mended where it stands, and the site moves down its ladder:
to a better grade, to torch's own kernels, and last to a slow form that holds a few rows at a time.
"""

import functools
import math
import time
from collections.abc import Callable

from ..runtime.current import NO_BLOCK, one_off
from ..runtime.errors import NOT_FINITE, FailedCheck, as_fault, is_gpu_fault, is_out_of_memory
from ..runtime.tensors import not_finite
from . import handover, repair, selection
from .backends import NATIVE, SPARSE
from .backends.base import Candidate
from .call import Call, Result
from .checking import Sample
from .precision import Precision
from .report import Served
from .request import Request
from .run import Run
from .sparsity import thinning
from .sparsity.budgets import AUDITED_ROWS

# A site is checked twice in 20 steps. Odd, to reach both halves of classifier-free guidance if they run apart.
CHECK_INTERVAL = 19
# What a call inside a model loses unless torch's own kernel serves it. One call in ten is compared, which takes Python
# about 1 ms: Flux on an H200. Where the GPU cannot mend a call, Python has to wait for each, and falls behind it.
CHECKING_MS, WAITING_MS = 0.15, 1.0
# Without a fused kernel SDPA holds every score in memory. This holds a few rows of one head.
IN_CHUNKS = Candidate(NATIVE, "math")
Rung = tuple[Candidate, Callable[[Call], Result], Served]


class Site:
    def __init__(self, call: Call, request: Request, run: Run) -> None:
        place = f"call {run.position + 1}"
        self.name = place if run.block == NO_BLOCK else f"block {run.block}, {place}"
        self.fault: str | None = None  # What the GPU found in its last call, and mended.
        self._request, self._first_step, self._device = request, run.step, call.device
        self._route = selection.route_for(call, request, run.report)
        self._bound = Precision[request.precision].bound(call.q.dtype)
        # Sites start apart, so that every step checks some.
        self._phase, self._calls = 2 * (run.block + 1) + run.position, 0
        lead = 0.0 if not run.in_model else CHECKING_MS if repair.may_take(call) else WAITING_MS
        self._row: repair.Row | None = None
        self.compared_rows = 0  # In the call whose finding is still unread.
        self._launch: Callable[[Call], Result]
        self._thinning: thinning.Thinning | None = None
        self._bind_first(self._route.kernel(lead), call, run)

    def serve(self, call: Call, run: Run) -> Result:
        while True:
            try:
                result = self._launch_and_check(call, run) if self._is_checked else self._launch(call)
                run.report.served[self._served] += 1
                return result
            except Exception as error:
                short_of_memory = is_out_of_memory(error)
                if is_gpu_fault(error) or run.is_capturing or self._is_last_rung(short_of_memory, call):
                    raise
                fault = as_fault(error)
            self._move_down(fault, short_of_memory, call, run)  # Outside the handler, whose traceback holds tensors.

    @property
    def can_be_captured(self) -> bool:
        """Not if Python has to wait for its check, or to read what sparse attention found."""
        on_any_stream = self.candidate.backend.limits_on(self._device).side_streams
        return on_any_stream and self._thinning is None and not (self._is_checked and self._row is None)

    def is_due(self, run: Run) -> bool:
        """For a comparison, whatever its turn: until it passes, throughout its first step, and when all are."""
        in_first_step = run.step is not None and run.step == self._first_step
        return not self._passed or run.compares_all or in_first_step or not run.counts_calls

    def take_finding(self, findings: list[repair.Finding], run: Run) -> None:
        if (row := self._row) is None:
            return
        finding, rows, self.compared_rows = findings[row.number], self.compared_rows, 0
        if finding.exact_was_not_finite:  # Its inputs are to blame.
            run.exact_was_not_finite, self._passed = True, False
            row.clear()
        elif not finding.was_finite:
            self.fault = NOT_FINITE
        elif rows:
            self.fault = self._judge(finding.error, rows, run)

    def read_sparse_findings(self, run: Run) -> None:
        if self._thinning is not None:
            self._thinning.read_findings(run.report)

    def _bind_first(self, planned: Candidate, call: Call, run: Run) -> None:
        """A site that may be sparse keeps the planned kernel beside it, for the calls in which that does not pay."""
        request = self._request
        if planned.backend is SPARSE:
            self._thinning = thinning.Thinning(planned, call)
        elif request.backend == "auto" and request.precision == "fast" and run.tries_sparse:
            ends = thinning.exact_ends(call.keys, run.picture_tokens)
            self._thinning = thinning.worth_trying(call, request, planned, self._route.milliseconds, ends, run.report)
        self._bind(planned, 1, call, run)
        if self._thinning is not None:
            otherwise = self.candidate, self._launch, self._served
            self._bind(self._thinning.candidate, 1, call, run)
            rungs = otherwise, (self.candidate, self._launch, self._served)
            self._launch = functools.partial(self._launch_sparse_or_dense, self._thinning, rungs, run)

    def _launch_sparse_or_dense(
        self, sparse: thinning.Thinning, rungs: tuple[Rung, Rung], run: Run, call: Call
    ) -> Result:
        is_live = not selection.capturing(call.device)
        if is_live:
            sparse.read_findings(run.report)
        is_sparse = sparse.takes_turn()
        self.candidate, launch, self._served = rungs[is_sparse]
        if not is_sparse:
            return launch(call)
        if is_live:
            sparse.warm_up(launch, call, run.report)
        call.budgets = sparse.budgets(thinning.exact_ends(call.keys, run.picture_tokens), run.forced_share)
        result = launch(call)
        if is_live:
            sparse.send_findings(call)
            if run.checks and not run.in_model:  # Python waits for the check there anyway.
                sparse.read_findings(run.report)
        return result

    def _bind(self, candidate: Candidate, head_groups: int, call: Call, run: Run) -> None:
        self.candidate, self._head_groups, self.fault, self._passed = candidate, head_groups, None, False
        self.compared_rows = 0
        self._launch = handover.bind(candidate, call, self._request)
        if head_groups > 1:
            split = handover.run_in_head_groups
            self._launch = functools.partial(split, candidate, request=self._request, groups=head_groups)
        self._served = self._route.served_by(candidate)
        self._is_checked = run.checks and candidate.backend is not NATIVE
        if self._row is not None:
            self._row.clear()
        elif self._is_checked and run.in_model and repair.may_take(call) and not selection.capturing(call.device):
            started, is_trial = time.perf_counter(), repair.is_untried(call)
            with one_off():
                self._row = repair.new_row(call, run.ledger_row)
            if is_trial:
                run.report.compiling_seconds += time.perf_counter() - started
        run.backends_used.add((candidate.backend, call.device))
        layout = handover.handed_layout(candidate.backend.limits_on(call.device), self._request)
        if self._request.layout not in ("auto", layout):
            run.report.add_note(f"{candidate.backend.name} has one layout, {layout}, and was handed that.")

    def _launch_and_check(self, call: Call, run: Run) -> Result:
        if call.q.is_cuda and not run.is_capturing and selection.capturing(call.device):
            return self._launch(call)
        if run.unread:
            run.read_ledger()
        if self.fault:
            raise FailedCheck(self.fault)
        sample, row = None, self._row
        is_due = not run.is_capturing and self.is_due(run)
        phase = self._phase + (0 if run.is_replayed else self._calls)
        if is_due or phase % CHECK_INTERVAL == 0:
            with one_off():
                sample = Sample(call, phase + (run.step or 0) * (is_due and run.compares_all))
        self._calls += 1
        call.alarm = None if row is None else row.alarm
        result = self._launch(call)
        if row is None:
            return self._checked_at_once(result, sample, call, run)
        if sample is not None:
            with one_off():
                row.add_error(sample.error_of(result))
            self.compared_rows = len(sample.rows)
        if call.budgets is not None:
            row.add_error(call.budgets.worst_error())
            self.compared_rows = AUDITED_ROWS
        try:
            row.redo_if_failed(result[0], call, self._bound, scan=not self.candidate.backend.sets_alarm)
        except Exception as error:  # No fault of the backend's.
            if run.is_capturing:
                raise
            repair.give_up_after(error, call)
            self._row = None
            return self._checked_at_once(result, sample, call, run)
        run.writing.append(self)
        return result

    def _checked_at_once(self, result: Result, sample: Sample | None, call: Call, run: Run) -> Result:
        """Python waits for the GPU here."""
        out, lse = result
        if not_finite(out):
            exact = handover.run_candidate(selection.exact(call, self._request, run.report), call, self._request)
            if not not_finite(exact[0]):
                raise FailedCheck(NOT_FINITE)
            run.exact_was_not_finite = True
            return exact
        if lse is not None and not (lse < math.inf).all():
            raise FailedCheck("gave an LSE of NaN or infinity")
        if call.budgets is not None and (fault := self._judge(call.budgets.worst_error().item(), AUDITED_ROWS, run)):
            raise FailedCheck(fault)
        if sample is not None:
            with one_off():
                error = sample.error_of(result).item()
            if error == math.inf:
                raise FailedCheck("hid NaN or infinity in its input")
            if fault := self._judge(error, len(sample.rows), run):
                raise FailedCheck(fault)
        return result

    def _judge(self, error: float, rows: int, run: Run) -> str | None:
        """Records a comparison of finite results, and returns the fault if there is one."""
        self._passed = error <= self._bound
        run.report.add_check(rows, error if self._passed else 0.0)
        return None if self._passed else f"was more than {self._bound * 100:g}% off"

    def _is_last_rung(self, short_of_memory: bool, call: Call) -> bool:
        if short_of_memory:
            return self.candidate == IN_CHUNKS and self._head_groups >= call.kv_heads
        return self.candidate in (selection.last_resort(call), IN_CHUNKS)

    def _move_down(self, fault: str, short_of_memory: bool, call: Call, run: Run) -> None:
        """For the rest of the run."""
        failed, head_groups = self.candidate, 1
        self.read_sparse_findings(run)
        self._thinning = call.budgets = None
        if failed.backend is SPARSE:
            safer = selection.next_safer(failed, call, self._request, run.report)
        elif short_of_memory and self._head_groups < call.kv_heads:
            safer, head_groups = failed, 4 * self._head_groups
        elif failed.backend is NATIVE:
            general = selection.last_resort(call)
            safer = IN_CHUNKS if failed == general else general
        elif short_of_memory:
            safer = selection.exact(call, self._request, run.report)
        else:
            safer = selection.next_safer(failed, call, self._request, run.report)
        replacement = safer.backend.name + " in head groups" * (head_groups > 1)
        run.report.add_redo(failed.backend.name, fault, replacement, self.name)
        run.moves += 1
        self._bind(safer, head_groups, call, run)
