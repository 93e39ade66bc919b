"""Times one long call, or several short ones against each other: interleaved, so that a drifting clock favours none."""

import contextlib
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping

import torch

from .current import with_current
from .errors import is_out_of_memory

SAMPLE_MS = 4.0
MOST_CALLS_PER_SAMPLE, PRIMING_CALLS = 20, 5
LONG_MS = 50.0  # Above this, a launch's latency of up to 0.5 ms does not matter.
FEWEST_ROUNDS = 2
# Heat moves a kernel's time by about a tenth. Another program on the card has doubled it, and changed the winner.
STEADY = 1.25
FEWEST_RACES, MOST_RACES = 2, 4  # While times are not steady. A slow card spends all its seconds on the first.
Functions = Mapping[str, Callable[[], object]]
Samples = dict[str, list[float]]
BUSY = 1.5  # A card that is now so much faster than when something was timed on it was busy then.


class Stopwatch:
    """Times work on a device, from an empty queue to an empty queue. One-off work inside is left out."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.ms = device, 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._counted(1), with_current(pause_stopwatch=lambda: self._counted(-1)):
            yield

    @contextlib.contextmanager
    def _counted(self, sign: int) -> Iterator[None]:
        started = self._now()
        yield
        self.ms += sign * (self._now() - started)

    def _now(self) -> float:
        torch.zeros(1, device=self._device).item()  # Waits for a device of any kind.
        return time.perf_counter() * 1000


def pace(device: torch.device) -> float:
    """Milliseconds for a fixed piece of work, which another program's steady load lengthens as it does any other.

    It is 0 for a CPU, whose speed drifts too much to tell, and infinite on a card that is too full to ask.
    """
    if device.type != "cuda":
        return 0.0
    try:
        x = torch.ones(2048, 2048, dtype=torch.float32, device=device)
        return _sample(lambda: x @ x, device, MOST_CALLS_PER_SAMPLE, primed=True)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return math.inf


class Pace:
    """Tells whether one stored measurement was taken on a busy card, and is stored with the next."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._when_dropped = device, math.inf

    def was_busy(self, stored: object) -> bool:
        """Only if the card is faster now at each of three tries, and not just between two bursts of other work."""
        if not isinstance(stored, float):
            return True
        if is_faster := all(stored > BUSY * pace(self._device) for _ in range(3)):
            self._when_dropped = stored / BUSY
        return is_faster

    def to_store(self) -> float:
        """Lower with each replacement, so that a card which is always somewhat busy soon keeps one measurement."""
        return min(pace(self._device), self._when_dropped)


def time_interleaved(functions: Functions, device: torch.device, rounds: int, seconds: float) -> dict[str, float]:
    """Median milliseconds a call, for functions that have run before."""
    return _medians(_race(functions, device, rounds, seconds, math.inf))


def time_undisturbed(
    functions: Functions, device: torch.device, rounds: int, seconds: float, drop_slower_than: float
) -> dict[str, float]:
    """The same from a race with steady times. Failing that, the lowest of each: other work only ever adds time."""
    deadline, lowest = time.perf_counter() + seconds, dict.fromkeys(functions, math.inf)
    for finished in range(1, MOST_RACES + 1):
        samples = _race(functions, device, rounds, deadline - time.perf_counter(), drop_slower_than)
        if all(map(_is_steady, samples.values())):
            return _medians(samples)
        lowest = {name: min(lowest[name], *times) for name, times in samples.items()}
        if finished >= FEWEST_RACES and time.perf_counter() > deadline:
            break
    return lowest


def _is_steady(times: list[float]) -> bool:
    """One slow sample is forgiven if there are enough others."""
    return sorted(times)[-2 if len(times) > FEWEST_ROUNDS else -1] <= min(times) * STEADY


def _medians(samples: Samples) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in samples.items()}


def _race(functions: Functions, device: torch.device, rounds: int, seconds: float, drop_slower_than: float) -> Samples:
    """Stops after `rounds`, or earlier once `seconds` are spent.

    A function that is `drop_slower_than` times as slow as the best drops out. It gets one more sample at the end, which
    shows if a burst of other work was to blame.
    """
    deadline = time.perf_counter() + seconds
    estimates = {name: max(_sample(function, device, 1), 1e-3) for name, function in functions.items()}
    calls = {name: max(1, min(MOST_CALLS_PER_SAMPLE, round(SAMPLE_MS / ms))) for name, ms in estimates.items()}
    samples: Samples = {name: [] for name in functions}
    racing, order = list(functions), random.Random(0)

    def sample(name: str) -> float:
        return _sample(functions[name], device, calls[name], estimates[name] < LONG_MS)

    for finished in range(1, rounds + 1):
        for name in racing:
            samples[name].append(sample(name))
        if finished >= FEWEST_ROUNDS:
            if time.perf_counter() > deadline:
                break
            best = min(min(samples[name]) for name in racing)
            racing = [name for name in racing if min(samples[name]) <= best * drop_slower_than]
        order.shuffle(racing)  # A kernel runs slower after one that has heated the card.
    for name in functions:
        if name not in racing:
            samples[name].append(sample(name))
    return samples


def _sample(function: Callable[[], object], device: torch.device, calls: int, primed: bool = False) -> float:
    """Calls run back to back, as in a model: whichever of host and GPU is slower sets the time."""
    if device.type != "cuda":
        started = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - started) * 1000 / calls
    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # These fill the queue, so that neither a launch's latency nor Python's first, slow passes are counted.
    for _ in range(min(calls, PRIMING_CALLS) if primed else 0):
        function()
    start.record(stream)
    for _ in range(calls):
        function()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) / calls
