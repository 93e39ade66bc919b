"""Timing on a card that another program uses for a while. The samples are planted, so no clock is involved."""

import itertools

import pytest
import torch

from sagepatch.attention import plan, timing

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
    burst = {("fast", 1): 2.1, ("fast", 2): 2.3, ("slow", 1): 1.6, ("slow", 2): 1.9}
    assert timed(monkeypatch, lambda *sample: burst.get(sample, 1.0))[0] == TRUE_MS


def test_a_card_that_is_busy_most_of_the_time(monkeypatch):
    times, samples = timed(monkeypatch, lambda name, number: 1.0 if number % 5 == 4 else 1.5 + number % 3)
    assert times == pytest.approx(TRUE_MS) and samples <= timing.MOST_RACES * (1 + plan.ROUNDS)
