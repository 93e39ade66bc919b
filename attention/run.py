"""The attention of one sampling run on one thread. It lives behind the op, so it costs no guard and no recompile."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..runtime.current import NO_BLOCK, with_current
from ..runtime.errors import describe, is_gpu_fault
from ..runtime.ledger import Ledger
from . import crashes, repair
from .backends.base import Backend
from .report import Report
from .request import Request

MOST_LEDGER_ROWS = 1024


class Run:
    """Inside a model, `in_model`, the GPU mends the calls that it can, and a kernel must gain what checking costs."""

    def __init__(self, checks: bool = True, in_model: bool = False) -> None:
        self.checks, self.in_model = checks, in_model
        self.report = Report()
        self.sites: dict[tuple[object, ...], Any] = {}
        self.backends_used: set[tuple[Backend, torch.device]] = set()
        self.exact_was_not_finite = False
        self.moves = 0  # Of sites down their ladders.
        # Turns cannot rotate in a graph. So that it never matters which calls a graph served, they then stand still.
        self.is_replayed = self.compares_all = False
        self.is_capturing = False  # Its own model call is going into a CUDA graph, with the sites that it has.
        self.forced_share = 0.0  # Only to measure speed: see Budgets.
        # What holds in the present model call.
        # May `auto` try sparse attention? It takes a run that lasts, and that knows where the picture's tokens are.
        self.tries_sparse = False
        self.picture_tokens: tuple[int, ...] | None = None  # How many of a call's tokens they can be. None: all.
        self.request = Request()
        self.exact_blocks: frozenset[int] = frozenset()
        self.exact_keys: frozenset[int] = frozenset()  # Calls with one of these key counts stay exact.
        self.step: int | None = None  # Shared by the calls of one sampling step, such as the halves of guidance.
        self.block, self.position = NO_BLOCK, 0
        # Until somebody marks where a model call begins, calls of one shape share a site and each is checked.
        self.counts_calls = False
        self._ledger: Ledger | None = None
        self._rows_taken = 0
        self.writing: list[Any] = []  # The sites that have used the ledger in the present model call.
        self.unread: list[Any] = []  # The same for the last one.

    def begin_model_call(self) -> None:
        self.block, self.position, self.counts_calls = NO_BLOCK, 0, True

    @contextlib.contextmanager
    def model_call(self) -> Iterator[None]:
        """Attention calls on this thread belong to the run while the context lasts."""
        self.begin_model_call()
        with with_current(attention=self):
            yield
        self._send_ledger()

    def ledger_row(self, device: torch.device) -> tuple[int, Tensor] | None:
        """A row's number and its words, if the ledger is on that device and has one left."""
        self._ledger = self._ledger or Ledger(device, MOST_LEDGER_ROWS, repair.WORDS)
        if self._rows_taken == MOST_LEDGER_ROWS or self._ledger.words.device != device:
            return None
        self._rows_taken += 1
        return self._rows_taken - 1, self._ledger.words[self._rows_taken - 1]

    def read_ledger(self) -> None:
        """At the first checked call of the next model call, when the GPU has work queued to cover the wait."""
        if self._ledger is not None and self.unread:
            findings = repair.findings(self._ledger.read()[: self._rows_taken])
            sites, self.unread = self.unread, []
            for site in dict.fromkeys(sites):
                site.take_finding(findings, self)

    def finish(self) -> None:
        """Reports the faults of the last model call, which no later call has acted on."""
        self._send_ledger()
        self.read_ledger()
        for site in self.sites.values():
            site.read_sparse_findings(self)
            if site.fault:
                self.report.add_redo(site.candidate.backend.name, site.fault, "exact attention", site.name)

    def remember_crash(self, error: BaseException) -> None:
        """A GPU fault surfaces at some later call, so every kernel that ran but torch's own is suspect."""
        if is_gpu_fault(error):
            for backend, device in self.backends_used:
                crashes.suspect(backend, device, f"the GPU crashed in a run that used it ({describe(error)})")

    def _send_ledger(self) -> None:
        if self._ledger is not None and self.writing:
            self._ledger.send()
            self.unread, self.writing = self.unread + self.writing, []


@contextlib.contextmanager
def recording(checks: bool = True) -> Iterator[Report]:
    """Collects a report of the `attend` calls inside."""
    run = Run(checks)
    run.tries_sparse = True
    with with_current(attention=run):
        yield run.report
    run.finish()
