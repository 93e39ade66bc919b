"""Timing on a card that another program uses for a while. The samples are planted, so no clock is involved."""

import itertools
import types

import pytest
import torch

from sagepatch.attention import plan
from sagepatch.runtime import timing

TRUE_MS = {"fast": 6.0, "slow": 8.6, "slowest": 19.0}


def timed(monkeypatch, slowdown):
    """With the number of samples taken. `slowdown` gets a function's name and how often it has been sampled."""
    counters = {name: itertools.count() for name in TRUE_MS}
    monkeypatch.setattr(timing, "_sample", lambda name, *_: TRUE_MS[name] * slowdown(name, next(counters[name])))
    names = {name: name for name in TRUE_MS}
    times = timing.time_undisturbed(names, torch.device("cpu"), plan.ROUNDS, 60.0, plan.HOPELESS)
    return times, next(counters["fast"])


def test_a_quiet_card_is_timed_once_and_by_the_median(monkeypatch):
    times, samples = timed(monkeypatch, lambda name, number: {1: 0.9, 5: 3.0}.get(number, 1.0))
    assert times["fast"] == TRUE_MS["fast"] and samples == 1 + plan.ROUNDS


def test_a_burst_that_knocks_out_the_fastest_in_the_first_rounds(monkeypatch):
    burst = {("fast", 1): 2.1, ("fast", 2): 2.3}
    assert timed(monkeypatch, lambda *sample: burst.get(sample, 1.0))[0] == TRUE_MS


def test_a_card_that_is_busy_most_of_the_time(monkeypatch):
    times, samples = timed(monkeypatch, lambda name, number: 1.0 if number % 5 == 4 else 1.5 + number % 3)
    assert times == pytest.approx(TRUE_MS) and samples <= timing.MOST_RACES * (1 + plan.ROUNDS)


@pytest.mark.parametrize("slower", [1, 10, 100])
def test_a_slow_card_is_timed_again_but_not_for_long(monkeypatch, slower):
    clock, races, race = [0.0], [], timing._race

    def sample(name, *_):
        milliseconds = slower * 10 * TRUE_MS[name] * next(scatter[name])
        clock[0] += milliseconds / 1000
        return milliseconds

    scatter = {name: itertools.cycle([1, 2]) for name in TRUE_MS}
    monkeypatch.setattr(timing, "_sample", sample)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(timing, "_race", lambda *arguments: races.append(1) or race(*arguments))
    timing.time_undisturbed({name: name for name in TRUE_MS}, torch.device("cpu"), 9, 2.0, plan.HOPELESS)
    slowest_round = 2 * slower * 10 * sum(TRUE_MS.values()) / 1000
    assert len(races) == 2 and clock[0] < 2.0 + 2 * (1 + timing.FEWEST_ROUNDS) * slowest_round
