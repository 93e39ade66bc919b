"""One site's sparse attention through a run: its budgets, what the audits found, and whether it pays."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from ...runtime.current import one_off
from ...runtime.errors import BackendUnavailableError
from ...runtime.ledger import Ledger
from .. import selection
from ..backends import SPARSE
from ..backends.base import Candidate
from ..call import Call, Result
from ..report import Report
from ..request import Request
from .budgets import ERROR, KEPT, MENDED, SHARE, WORDS, Budgets

DENSE_TWINS = {"hopper": "triton_fp8/hopper", "mma": "triton_int8_pv"}  # The kernel that each form runs, by its name.
# Regrouping, routing and the audit take as long as so many more keys would, and a fixed time. On an H200.
OVERHEAD_KEYS, OVERHEAD_MS = 6000, 0.3
TYPICAL_SHARE = 0.3  # `auto` tries a layer only if it would gain at this share.
WASTE = 0.015  # Of a layer's time: what `auto` spends on trying again where sparse attention did not pay.
_warmed_up: set[tuple[object, ...]] = set()


class Costs(NamedTuple):
    """By the plan's stored times, so that a seed takes the same kernels in every run."""

    own_ms: float  # Of the sparse form's kernel on every tile.
    dense_ms: float  # Of the kernel that serves otherwise.
    keys: int

    def over_dense(self, share: float) -> float:
        return (self.own_ms * (share + OVERHEAD_KEYS / self.keys) + OVERHEAD_MS) / self.dense_ms


class Thinning:
    """With `costs` it rests after a call that did not pay, the longer the more that call lost."""

    def __init__(self, candidate: Candidate, like: Call, costs: Costs | None = None) -> None:
        self.candidate, self._costs = candidate, costs
        with one_off():  # It outlasts the model call.
            self._ledger = Ledger(like.device, like.batch, like.heads, WORDS)
        self._words = self._ledger.words.view(torch.float32)
        self._calls, self._calls_to_rest, self._unread_operations = 0, 0, 0

    def warm_up(self, launch: Callable[[Call], Result], call: Call, report: Report) -> None:
        """A longer call than the trial's compiles more kernels, which must not count as the model's time."""
        key = (call.device, call.label, call.q.stride(), call.k.stride(), call.v.stride())
        if call.q.is_cuda and key not in _warmed_up:
            started = time.perf_counter()
            with one_off():
                launch(call)
            _warmed_up.add(key)
            report.compiling_seconds += time.perf_counter() - started

    def takes_turn(self) -> bool:
        self._calls_to_rest -= 1
        return self._calls_to_rest < 0

    def budgets(self, exact_ends: int, forced_share: float) -> Budgets:
        self._calls += 1
        return Budgets(self._words, self._calls, exact_ends, forced_share)

    def send_findings(self, call: Call) -> None:
        self._ledger.send()
        self._unread_operations = call.operations

    def read_findings(self, report: Report) -> None:
        """Of its last call. Inside a model that was a whole model call ago, so the GPU has other work meanwhile."""
        if not self._unread_operations:
            return
        heads = self._ledger.read().view(torch.float32).flatten(0, 1).tolist()
        share = sum(head[SHARE] for head in heads) / len(heads)
        kept, redone = max(head[KEPT] for head in heads), [head[ERROR] for head in heads if head[MENDED]]
        report.sparsity.add_call(self._unread_operations, share, kept, redone)
        self._unread_operations = 0
        if self._costs is not None:
            self._calls_to_rest = int((self._costs.over_dense(share) - 1) / WASTE)


def exact_ends(tokens: int, picture_tokens: tuple[int, ...] | None) -> int:
    """Models put text, conditioning and audio before or after the picture, so that many are exact at both ends."""
    if picture_tokens is None:
        return 0
    return min((tokens - size for size in picture_tokens if size <= tokens), default=tokens)


def worth_trying(
    call: Call, request: Request, dense: Candidate, milliseconds: dict[str, float], ends: int, report: Report
) -> Thinning | None:
    """For `auto`. Nothing is compiled for a call that is too short to gain."""
    if dense.name not in milliseconds or SPARSE.refusals(call) or SPARSE.problems(call.device):
        return None
    if (own_ms := milliseconds.get(DENSE_TWINS.get(SPARSE.variants(call)[0], ""))) is None:
        return None
    costs, thinnable = Costs(own_ms, milliseconds[dense.name], call.keys), max(0, 1 - 2 * ends / call.keys) ** 2
    if costs.over_dense(1 - thinnable * (1 - TYPICAL_SHARE)) >= 1:
        return None
    try:
        first = selection.route_for(call, request._replace(backend=SPARSE.name), report).first
    except BackendUnavailableError:
        first = dense
    if first.backend is not SPARSE:
        report.add_note("Sparse attention failed its self-test, so attention stays dense. Update torch and Triton.")
        return None
    return Thinning(first, call, costs)
