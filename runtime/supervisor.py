"""The supervisor: makes a model call with our parts, and with fewer or none when they fail it or gain nothing."""

import gc
import threading
from collections.abc import Sequence
from typing import Any

import torch

from .errors import NOT_FINITE, OUT_OF_MEMORY, FailedCheck, as_fault, is_gpu_fault
from .ledger import Ledger
from .parts import ModelCall, Part, applied
from .replay import REPLAY, Replay
from .saved_inputs import SavedInputs
from .tensors import not_finite, tensors_in
from .timing import Stopwatch
from .verdict import Choice, Comparison, Record, Verdict, label

# Waiting for a call's scan leaves the GPU idle for some milliseconds, which do not show beside a call of this length.
WAITS_FROM_MS = 2000.0
LONGEST_REPLAYED_MS = 400.0  # No model's Python takes so long, so the GPU sets the pace of such a call.
_one_verdict_at_a_time = threading.Lock()  # The threads of two like cards must reach the same.


class BeginAgain(Exception):
    """Repeating the model call cannot undo a fault, so sampling must begin again. The message says why."""


class Supervisor:
    """For one model and one run. When a call fails, the last of the parts is the first to go."""

    def __init__(
        self, parts: Sequence[Part], others: Sequence[str] = (), timed: bool = True, replay: Replay | None = None
    ) -> None:
        """`others` names other people's code inside the model, which runs twice only to save the render."""
        self.active, self._others, self._timed = list(parts), others, timed
        self.replay = replay  # It serves the parts all together, or not at all.
        self._replayed_parts: list[Part] | None = None
        self.suspects: list[Part] = []  # Taken out for a fault that may yet prove to be the model's own.
        self.verdict: Verdict | None = None
        self.not_compared: str | None = None  # Why there is no verdict.
        self.repeated_calls = 0
        self.stock_was_not_finite = False
        self._may_begin_again = self._may_scan_late = False
        self._steps_to_replay = 0
        self._scans: Ledger | None = None
        self._provisional: tuple[Record, list[torch.Size]] | None = None  # Until a second call of that size is timed.
        self._model_at_start: SavedInputs | None = None

    @property
    def has_work(self) -> bool:
        return bool(self.active or self.suspects)

    @property
    def figures(self) -> tuple[float, float] | None:
        """By the verdict, for the way in which this run went: a model call's milliseconds, and how far it moved."""
        if (verdict := self.verdict) is None:
            return None
        if self._replayed_parts is None:
            return verdict.ms, verdict.moved
        if verdict.replay and self.replay and self.replay.calls:
            return verdict.replay.ms, verdict.moved_by_all
        return verdict.milliseconds[label(tuple(part.name for part in self._replayed_parts))], verdict.moved_by_all

    @property
    def has_borrowed_verdict(self) -> bool:
        return self.verdict is not None and bool(self._others)

    def judge_alone(self, alone: ModelCall, record: Record) -> None:
        """Reaches a verdict for the run to borrow, on its first call without the other code. No output is used."""
        with _one_verdict_at_a_time:
            if not self._timed or all(part.required for part in self.active) or record.read() is not None:
                return
            judge, saved = Supervisor(self.active, replay=self.replay), None
            try:
                saved = alone.saved()
                judge._judged(alone, record, needs_output=False)
                self.active, self.not_compared = judge.active, judge.not_compared
            except Exception as error:  # The model may need that code.
                if is_gpu_fault(error):
                    raise
                record.write(f"without {self._others[0]} the model {as_fault(error)}", lasting=False)
                for part in self.active:
                    part.stepped_aside = part.fault = None
        gc.collect()
        alone.recover()
        if saved is not None:
            saved.restore()
        for part in self.active:
            part.start_over()

    def first_call(self, call: ModelCall, record: Record, may_begin_again: bool, unnoticed: bool, steps: int) -> Any:
        """`unnoticed` says that no other code between the sampler and the model would see sampling begin again.

        `steps` is how often each of its calls will come again.
        """
        self._may_begin_again, others = may_begin_again, self._others
        self._steps_to_replay = steps if unnoticed and not others else 0  # Such code may change the model at any step.
        self._model_at_start = SavedInputs((), attributes=call.attributes()) if unnoticed and not others else None
        with _one_verdict_at_a_time:
            known = record.read()
            output = self._judged(call, record) if known is None and not others else None
        if output is None:
            if isinstance(known, Verdict):
                self._follow(known, call)
            else:
                self.not_compared = (
                    known or self.not_compared or f"{others[0]} is inside the model, and must not run twice"
                )
            output = self.call(call)
        is_short = self.verdict is not None and min(self.verdict.milliseconds.values()) < WAITS_FROM_MS
        self._may_scan_late = may_begin_again and unnoticed and is_short and not others
        return output

    def call(self, call: ModelCall) -> Any:
        if self._provisional is None or self.verdict is None or self._provisional[1] != call.shapes():
            return self._sound_output(call)[0]
        (record, _), self._provisional = self._provisional, None
        with (stopwatch := Stopwatch(call.device)).running():
            output, saved = self._sound_output(call)
        if saved is not None and not self.repeated_calls and stopwatch.ms < self.verdict.ms:
            self.verdict.milliseconds[self.verdict.kept] = stopwatch.ms
            record.write(self.verdict, lasting=True)
        return output

    def read_last_scan(self) -> None:
        if self._may_scan_late and self._scans is not None and self._scans.read().any():
            raise BeginAgain(f"an earlier step {NOT_FINITE}")

    def release(self) -> None:
        """When its run ends."""
        if self.replay:
            self.replay.release()

    def rewind(self) -> None:
        """Before sampling begins again: the model may have kept something of a call whose scan was read late."""
        if self._model_at_start is not None:
            self._model_at_start.restore()

    def _sound_output(self, call: ModelCall) -> tuple[Any, SavedInputs | None]:
        """With the saved inputs, unless stock made it: that call has all the memory that it would have without us."""
        saved, faults, removed = None, [], []
        while self.active:
            try:
                saved = saved or call.saved()
                run = self.replay.run if self.replay and self.active == self._replayed_parts else _run
                output = self._scanned(run(call, self.active), call.device)
                break
            except Exception as error:
                if is_gpu_fault(error) or isinstance(error, BeginAgain):
                    raise
                faults.append(as_fault(error))
            # Outside the handler, since a traceback holds the tensors of the attempt.
            removed.append(self.active.pop())
            self.repeated_calls += 1
            self.release()
            gc.collect()
            call.recover()
            if saved is not None:
                saved.restore()
        if removed:
            _blame(removed, faults[-1], self._others)
        if self.active:
            return output, saved
        del saved
        self.suspects += removed
        return self._stock_output(call, faults[0] if faults and self._others and self._may_begin_again else None), None

    def _stock_output(self, call: ModelCall, spoilt_by: str | None) -> Any:
        """`spoilt_by` is a fault whose damage a cache inside the model may hold, until sampling begins again."""
        try:
            output = call.forward(*call.args, **call.kwargs)
        except Exception as error:
            if is_gpu_fault(error) or spoilt_by in (None, as_fault(error)):
                self._acquit("the model call fails without SagePatch too")
                raise
        else:
            if not (self.suspects and any(map(not_finite, tensors_in(output)))):
                return output
            if spoilt_by is None:
                self.stock_was_not_finite = True
                self._acquit("the model gives NaN or infinity without SagePatch too")
                return output
        call.recover()
        for part in self.suspects:
            part.stepped_aside = "a model call failed, so sampling began again without it; the picture is not affected"
        raise BeginAgain(f"a model call failed, and {self._others[0]} may have kept the damage")

    def _acquit(self, why: str) -> None:
        for part in self.suspects:
            part.fault, part.stepped_aside = None, why
        self.suspects = []

    def _scanned(self, output: Any, device: torch.device) -> Any:
        """Where sampling can begin again, a scan is read one call later, so that the GPU is never left idle."""
        self.read_last_scan()
        scans = self._scans = self._scans or Ledger(device, 1)
        scans.words.copy_(torch.stack([not_finite(x).to(device) for x in tensors_in(output) if x.numel()]).any())
        scans.send()
        if not self._may_scan_late and scans.read().any():
            self._scans = None
            raise FailedCheck(NOT_FINITE)
        return output

    def _judged(self, call: ModelCall, record: Record, needs_output: bool = True) -> Any:
        """The first output of a run that has no verdict yet, with the same bits as in the runs that follow it."""
        parts = {part.name: part for part in self.active}
        with (first := Stopwatch(call.device)).running():
            output, saved = self._sound_output(call)
        if saved is None or self.repeated_calls:
            self.not_compared = "the first model call failed"
            return output

        after_first = SavedInputs((), attributes=call.attributes())

        def run(choice: Choice) -> tuple[Any, float]:
            saved.restore()
            with (stopwatch := Stopwatch(call.device)).running():
                result = _run(call, [parts[name] for name in choice], trial=True)
            return result, stopwatch.ms

        tolerance = max(part.tolerance for part in self.active)
        required = tuple(name for name, part in parts.items() if part.required or not self._timed)
        try:
            comparison = Comparison(run, tuple(parts), output, first.ms)
            too_far, moved = comparison.too_far(tolerance)
            verdict = None if too_far else comparison.verdict(required, tolerance, self._timed)
            if verdict and self.replay and verdict.milliseconds[label(tuple(parts))] < LONGEST_REPLAYED_MS:
                is_blocked = self.replay.is_blocked(call)
                verdict.replay = None if is_blocked else self.replay.try_out(call, self.active, saved.restore)
                verdict.lacked += [REPLAY] * is_blocked
        except Exception as error:
            if is_gpu_fault(error):
                raise
            self.not_compared = f"the comparison {as_fault(error)}"
        if self.not_compared:
            record.write(self.not_compared, lasting=False)
            call.recover()
            after_first.restore()
            return output
        if verdict is None:  # What a check finds in the data is not stored.
            self.not_compared = "its output was too far from stock's"
            del self.active[-len(too_far) :]
            _blame([parts[name] for name in too_far], f"moved the model's output by {min(moved, 9.99):.0%}", ())
        else:
            dropped = [part for name, part in parts.items() if not verdict.keeps(name)]
            verdict.lacked += [name for part in dropped for name in part.lacks()]
            record.write(verdict, lasting=not any(part.was_hindered() for part in dropped))
            self._follow(verdict, call)
            is_provisional = comparison.is_provisional and not self._replayed_parts
            self._provisional = (record, call.shapes()) if is_provisional else None
            if comparison.first_output_is_sound and len(self.active) == len(parts):
                after_first.restore()
                return output
        del output, after_first
        saved.restore()
        saved.tensors.clear()  # Stock may make the next call, and needs all the memory that it would have without us.
        for part in parts.values():
            part.start_over()
        return self._sound_output(call)[0] if needs_output else None

    def _follow(self, verdict: Verdict, call: ModelCall) -> None:
        self.verdict, every = verdict, label(tuple(part.name for part in self.active))
        is_untimed = not self._timed and self._steps_to_replay
        gains = is_untimed or verdict.gains_by_replay(every, self._steps_to_replay)
        if self.replay and gains and not self.replay.is_blocked(call):
            self._replayed_parts = list(self.active)
            for part in self.active:
                part.is_replayed = True
            return
        for part in self.active:
            if not verdict.keeps(part.name):
                part.stepped_aside = (
                    f"it gains nothing here: a model call takes {verdict.best_ms_with(part.name):.0f} ms with it and "
                    f"{verdict.ms:.0f} ms without; no action is needed"
                )
        self.active = [part for part in self.active if verdict.keeps(part.name)]


def _run(call: ModelCall, parts: Sequence[Part], trial: bool = False) -> Any:
    with applied(parts, call, trial):
        return call.forward(*call.args, **call.kwargs)


def _blame(removed: Sequence[Part], fault: str, others: Sequence[str]) -> None:
    """The call was sound only once the last of them had gone."""
    *innocent, culprit = removed
    for part in innocent:
        part.stepped_aside = "it was taken out in the search for another node's fault; no action is needed"
    cure = "a smaller size would leave it room" if fault == OUT_OF_MEMORY else "the picture is not affected"
    if others:
        cure = f"{others[0]} saw both calls, so if the picture looks wrong, bypass this node"
    culprit.fault, culprit.stepped_aside = fault, f"it {fault}, so that model call was made again without it; {cure}"
