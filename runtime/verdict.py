"""The verdict: whether a model call with our parts gives stock's output, and which parts make it faster.

Its first call is a poor witness for either side. That one also loads the weights and warms every library up, and
dynamic VRAM gives it an exact LoRA where later calls get a rounded one. So its time counts only as an upper bound, and
no part is blamed for its output before both sides have run again.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

import torch

from . import storage, timing
from .environment import describe_device
from .replay import ReplayTimes
from .tensors import distance, on_host

FORMAT = 2
LEAST_GAIN = 1.015  # Over the best choice with fewer parts. Calls are no surer than this.
LONG_MS = 1000.0  # A call of stock's that is too dear to repeat once the gain is clear.
WARM_UP_MS, WARM_UP_SHARE = 1500.0, 1 / 3  # The lesser is what stock's first long call may owe to warming up.
SECONDS, FEWEST_ROUNDS, MOST_ROUNDS = 3.0, 4, 9  # For calls under LONG_MS.
# A CPU's speed has swung twofold for seconds on end. While rounds differ by more than this, the race is prolonged.
STEADY, UNSTEADY_SECONDS, UNSTEADY_ROUNDS = 1.15, 15.0, 15
Choice = tuple[str, ...]  # The names of the parts that are on.
STOCK: Choice = ()


@dataclass
class Verdict:
    kept: str  # The label of the best choice.
    milliseconds: dict[str, float]  # Of one model call, by the label of each choice that was timed.
    moved: float  # The relative distance of the output from stock's, with the parts that are kept.
    moved_by_all: float  # The same with every part.
    lacked: list[str] = field(default_factory=list)  # What did not work then, for a part that is not kept.
    size: int = 0  # Of the inputs that were timed. The verdict serves similar sizes too.
    replay: ReplayTimes | None = None  # With every part. None if the call could not be replayed.

    @property
    def ms(self) -> float:
        return self.milliseconds[self.kept]

    @property
    def stock_ms(self) -> float:
        return self.milliseconds[label(STOCK)]

    def keeps(self, part: str) -> bool:
        return part in self.kept.split("+")

    def gains_by_replay(self, every: str, steps: int) -> bool:
        """Over a whole run, whose first call stays in Python and whose second is captured. `every` labels all parts."""
        if self.replay is None or steps < 2 or every not in self.milliseconds:
            return False
        replayed = self.milliseconds[every] + self.replay.capture_ms + (steps - 1) * self.replay.ms
        return replayed * LEAST_GAIN < steps * self.ms

    def best_ms_with(self, part: str) -> float:
        return min(ms for choice, ms in self.milliseconds.items() if part in choice.split("+"))


def label(choice: Choice) -> str:
    return "+".join(choice) or "stock"


class Comparison:
    """Makes one model call again with fewer parts or none. `run` returns the output and its milliseconds."""

    def __init__(self, run: Callable[[Choice], tuple[Any, float]], parts: Choice, output: Any, ms: float) -> None:
        self._run, self._parts = run, parts
        self._ms: dict[Choice, float] = {}  # The lowest of each, since other work only ever adds time.
        self._latest: dict[Choice, float] = {}
        self._moved = {STOCK: 0.0}
        self._reference: list[torch.Tensor] = []
        self._sample(STOCK)
        self._first_ms, self._moved[parts] = ms, distance(output, self._reference)
        self.first_output_is_sound = True
        self.is_provisional = False  # Our time is the first call's, and later ones will be shorter.

    def too_far(self, tolerance: float) -> tuple[Choice, float]:
        """The parts that must go, last first, for the output to be near stock's; and how far off the culprit was."""
        if self._moved[self._parts] <= tolerance:
            return STOCK, 0.0
        self.first_output_is_sound, earlier = False, self._reference
        self._sample(STOCK)
        tolerance += 2 * distance(self._reference, earlier)
        choice, moved = self._parts, 0.0
        while choice and self._sample(choice) > tolerance:
            choice, moved = choice[:-1], self._moved[choice]
        return self._parts[len(choice) :][::-1], moved

    def verdict(self, required: Choice, tolerance: float, timed: bool) -> Verdict:
        """For parts that are near stock's output together. Those in `required` stay whatever their speed."""
        parts = self._parts
        nothing_to_decide = required == parts and (self._first_ms > LONG_MS or not timed)
        if nothing_to_decide or self._is_clear(self._first_ms):
            self.is_provisional, self._ms[parts] = True, min(self._first_ms, self._ms.get(parts, math.inf))
        else:
            self._race([parts[:count] for count in range(len(parts), -1, -1)])
            # The later part alone needs graphs of its own, so it is tried only if the earlier one is in doubt.
            if len(parts) > 1 and not required and self._ms[STOCK] < LONG_MS and not self._gains(parts[:1], STOCK):
                self._race([parts[1:], *self._ms])
        eligible = [each for each in self._ms if set(required) <= set(each) and self._moved[each] <= tolerance]
        best, *others = sorted(eligible or [parts], key=len)
        for choice in others:
            best = choice if self._gains(choice, best) else best
        milliseconds = {label(choice): ms for choice, ms in self._ms.items()}
        return Verdict(label(best), milliseconds, self._moved[best], self._moved[parts])

    def _gains(self, choice: Choice, over: Choice) -> bool:
        return self._ms[choice] * LEAST_GAIN < self._ms[over]

    def _is_clear(self, our_ms: float) -> bool:
        """Short calls of ours would show that stock's only seemed long."""
        stock_ms = self._ms[STOCK]
        return stock_ms > LONG_MS and LONG_MS / 2 < our_ms < stock_ms - min(WARM_UP_MS, WARM_UP_SHARE * stock_ms)

    def _race(self, choices: Sequence[Choice]) -> None:
        """In turns, since a CPU's speed drifts. The longer a call, the less its warming up matters."""
        started, rounds = time.perf_counter(), []
        for finished in itertools.count(1):
            for choice in choices if finished % 2 else reversed(choices):
                if choice or finished > 1:  # Stock has run once already.
                    self._sample(choice)
                if self._is_clear(self._ms.get(self._parts, math.inf)):
                    return
            rounds.append({choice: self._latest[choice] for choice in choices})
            slowest = max(self._ms.values())
            fewest = 1 if slowest > 10 * LONG_MS else 2 if slowest > LONG_MS else FEWEST_ROUNDS
            is_steady = finished < FEWEST_ROUNDS or _is_steady(rounds)
            most, seconds = (MOST_ROUNDS, SECONDS) if is_steady else (UNSTEADY_ROUNDS, UNSTEADY_SECONDS)
            if finished >= most or (finished >= fewest and time.perf_counter() > started + seconds):
                break
        if finished >= FEWEST_ROUNDS:
            self._ms |= _without_drift(rounds)

    def _sample(self, choice: Choice) -> float:
        """How far its output is from stock's latest."""
        output, ms = self._run(choice)
        self._latest[choice], self._ms[choice] = ms, min(ms, self._ms.get(choice, math.inf))
        if choice:
            self._moved[choice] = distance(output, self._reference)
        else:
            self._reference = on_host(output)
        return self._moved[choice]


def _is_steady(rounds: Sequence[dict[Choice, float]]) -> bool:
    """Each choice is forgiven its slowest call, such as its first."""
    times = (sorted(each[choice] for each in rounds) for choice in rounds[0])
    return all(each[-2] <= each[0] * STEADY for each in times)


def _without_drift(rounds: Sequence[dict[Choice, float]]) -> dict[Choice, float]:
    """Each choice's usual share of a round, at the usual pace of a round. One lucky call then decides nothing."""
    paces = [statistics.geometric_mean(each.values()) for each in rounds]
    usual = statistics.median(paces)
    return {
        choice: usual * statistics.median(each[choice] / pace for each, pace in zip(rounds, paces, strict=True))
        for choice in rounds[0]
    }


# By file. A text says why the comparison could not be made, which is then not attempted again until a restart.
_in_memory: dict[Path, Verdict | str] = {}


class Record:
    """Where the verdict for one model, size class and set of versions is kept."""

    def __init__(self, device: torch.device, subject: object, works: Callable[[str], bool], size: int = 0) -> None:
        self._works, self._size = works, size
        self._pace = timing.Pace(device)
        self._key = {"format": FORMAT, "device": describe_device(device), "subject": repr(subject)}
        self._path = storage.cache_folder() / "verdicts" / f"{storage.digest(self._key)}.json"

    def read(self) -> Verdict | str | None:
        if self._path not in _in_memory and (verdict := self._from_disk()):
            _in_memory[self._path] = verdict
        return _in_memory.get(self._path)

    def may_keep(self, part: str) -> bool:
        return not isinstance(known := self.read(), Verdict) or known.keeps(part) or known.replay is not None

    def write(self, verdict: Verdict | str, lasting: bool) -> None:
        _in_memory[self._path] = verdict
        if isinstance(verdict, Verdict):
            verdict.size = self._size
        if lasting and isinstance(verdict, Verdict):
            storage.write_json(self._path, {"key": self._key, "pace": self._pace.to_store(), **asdict(verdict)})

    def _from_disk(self) -> Verdict | None:
        entry = storage.read_json(self._path)
        kept, times, lacked, replay = map(entry.get, ("kept", "milliseconds", "lacked", "replay"))
        moved = [entry.get("moved"), entry.get("moved_by_all")]
        if entry.get("key") != self._key or not (isinstance(kept, str) and isinstance(times, dict)):
            return None
        sound = {kept, label(STOCK)} <= set(times) and all(isinstance(ms, float) and ms > 0 for ms in times.values())
        if not sound or not _are_two_floats(moved) or self._pace.was_busy(entry.get("pace")):
            return None
        if not isinstance(lacked, list) or any(self._works(str(name)) for name in lacked):
            return None
        replay = ReplayTimes(*replay) if _are_two_floats(replay) else None
        return Verdict(kept, times, entry["moved"], entry["moved_by_all"], lacked, entry.get("size", 0), replay)


def _are_two_floats(value: Any) -> TypeGuard[list[float]]:
    return isinstance(value, list) and list(map(type, value)) == [float, float]


def forget() -> None:
    """Drops what this process has learnt, as a restart would."""
    _in_memory.clear()
