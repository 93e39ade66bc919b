"""`auto`: what it picks, what it keeps on disk, and how little it measures."""

import itertools
import json
import os

import pytest
import torch

from sagepatch.attention import attend, plan, recording, selection
from sagepatch.attention.backends import BACKENDS, triton_kernels
from sagepatch.attention.backends.base import Candidate
from sagepatch.attention.call import Call
from sagepatch.runtime import storage, timing
from support.planted import Planted, out_of_memory, raising, slow_down_native, with_named_kernels
from support.tensors import qkv

pytestmark = pytest.mark.usefixtures("only_native")


@pytest.fixture
def field(plant, monkeypatch):
    slow_down_native(monkeypatch, 0.06)
    seconds = {"fast": 0.0, "balanced": 0.015, "high": 0.035}
    return {grade: plant(Planted(grade, grade=grade, seconds=seconds[grade])) for grade in seconds}


def choice(**options):
    with recording() as report:
        attend(*qkv(keys=options.pop("keys", 150)), **options)
    (backend,) = report.calls_by_backend()
    return backend, report.measuring_seconds > 0


@pytest.mark.parametrize("precision", ["exact", "high", "balanced", "fast"])
def test_the_fastest_that_meets_the_precision(field, precision):
    assert choice(precision=precision)[0] == precision.replace("exact", "native")


def test_short_key_sequences_stay_exact(field):
    assert choice(keys=77)[0] == "native"


def test_the_speed_up_is_reported(field):
    with recording() as report:
        attend(*qkv())
    assert 1.5 < report.speed_up() < 5


@pytest.mark.parametrize(("exact_ms", "winner"), [(1.01, "exact"), (1.03, "balanced")])
def test_a_near_tie_goes_to_the_more_exact(exact_ms, winner):
    candidates = [Candidate(Planted(grade, grade=grade), "") for grade in ("balanced", "exact")]
    assert plan.by_speed(candidates, {"balanced": 1.0, "exact": exact_ms}, Call(*qkv(), None, 1.0))[0].name == winner


def test_sdpa_does_not_compete_with_the_kernels_that_it_chooses_among(monkeypatch):
    with_named_kernels(monkeypatch, {"default": 0.0, "cudnn": 0.02, "efficient": 0.04})
    with recording() as report:
        attend(*qkv())
    assert [kernel for kernel, _ in report.calls] == ["native/cudnn"]


def test_sdpa_competes_when_no_named_kernel_passes_its_trial(plant, monkeypatch):
    with_named_kernels(monkeypatch, {"default": 0.0, "flash": 0.0}, broken="flash")
    plant(Planted(seconds=0.05))
    assert choice()[0] == "native"


def test_a_kernel_that_failed_its_trial_is_no_reference_for_the_checks(plant, monkeypatch):
    with_named_kernels(monkeypatch, {"default": 0.0, "flash": 0.0}, broken="flash")
    plant(Planted())
    assert choice(backend="planted")[0] == "planted"


def test_the_choice_survives_a_restart_and_serves_similar_sizes(field):
    assert choice() == ("balanced", True)
    selection.forget()
    field["balanced"].seconds = 0.1
    assert choice() == choice(keys=151) == ("balanced", False)
    assert choice(keys=600) == ("high", True)


@pytest.mark.parametrize("changed", ["library", "gpu"])
def test_another_library_or_gpu_is_measured_anew(field, monkeypatch, changed):
    choice()
    selection.forget()
    if changed == "library":
        monkeypatch.setattr(field["high"], "build", lambda: "a newer build")
    else:
        monkeypatch.setattr(plan, "describe_device", lambda device: "another card")
    assert choice()[1]


@pytest.mark.parametrize("damage", [b"", b'{"key":', b"[1]", b"\xff\xfe\x00", {"balanced": "1"}, {"high": -1.0}, []])
def test_a_damaged_plan_is_rebuilt(field, fresh_cache, damage):
    choice()
    (path,) = (fresh_cache / "plans").iterdir()
    entry = json.loads(path.read_text())
    path.write_bytes(damage if isinstance(damage, bytes) else json.dumps({**entry, "milliseconds": damage}).encode())
    selection.forget()
    assert choice() == ("balanced", True)
    assert json.loads(path.read_text())["milliseconds"].keys() == entry["milliseconds"].keys()


@pytest.mark.parametrize(("fault", "in_trial"), [(raising, True), (raising, False), (out_of_memory, False)])
def test_a_kernel_that_could_not_be_timed_gets_its_turn_once_it_is_cured(field, fault, in_trial):
    field["balanced"].fault, field["balanced"].faulty_in_trial = fault, in_trial
    assert choice() == ("high", True)
    selection.forget()
    assert choice() == ("high", not in_trial)
    field["balanced"].fault = None
    selection.forget()
    assert choice() == ("balanced", True)


def test_an_unwritable_cache_is_done_without(field, fresh_cache, caplog):
    fresh_cache.write_text("a file is in the way")
    assert [choice(), choice(keys=151), choice(keys=600)] == [
        ("balanced", True),
        ("balanced", False),
        ("balanced", True),
    ]
    assert caplog.text.count("Set SAGEPATCH_CACHE") == 1


@pytest.mark.parametrize(
    ("shape", "measured"),
    [
        ((1, 4608, 24, 128), (1, 4608, 24, 128)),
        ((2, 75600, 40, 128), (1, 75600, 2, 128)),
        ((1, 750_000, 4, 128), (1, 18229, 1, 128)),
    ],
)
def test_measuring_caps_heads_and_queries(shape, measured):
    x = torch.empty(shape, device="meta")
    capped = plan._capped(Call(x, x, x, None, 1.0))
    assert capped.q.shape == measured and capped.keys == shape[1] and capped.operations <= plan.MOST_OPERATIONS


def test_an_update_to_any_of_our_kernels_is_another_build(tmp_path, monkeypatch):
    monkeypatch.setattr(triton_kernels, "KERNELS", tmp_path)
    for name in ("launch.py", "hopper.py"):
        (tmp_path / name).touch()
    before = BACKENDS["triton_fp8"].build()
    os.utime(tmp_path / "hopper.py", (2e9, 2e9))
    assert BACKENDS["triton_fp8"].build() != before


@pytest.mark.parametrize(("pace_then", "again"), [(1.2, False), (2.0, True)])
def test_a_plan_from_a_busy_card_is_measured_again_once_the_card_is_free(field, monkeypatch, pace_then, again):
    def started_at(pace):
        monkeypatch.setattr(timing, "pace", lambda device: pace)
        selection.forget()
        return choice()

    field["balanced"].seconds = 0.05
    assert [started_at(pace_then), started_at(pace_then)] == [("high", True), ("high", False)]
    field["balanced"].seconds = 0.0
    assert started_at(1.0) == (("balanced", True) if again else ("high", False))
    assert not started_at(1.0)[1]


@pytest.mark.parametrize(("free_tries", "most_measurements"), [(1, 1), (3, 4)])
def test_a_card_that_is_busy_in_bursts_soon_keeps_one_plan(field, monkeypatch, free_tries, most_measurements):
    """At each start it is free for some tries, and four times as slow by the end of a measurement."""

    def measures_at_a_start():
        paces = itertools.chain([1.0] * free_tries * any(storage.cache_folder().glob("plans/*")), itertools.repeat(4.0))
        monkeypatch.setattr(timing, "pace", lambda device: next(paces))
        selection.forget()
        return choice()[1]

    assert [measures_at_a_start() for _ in range(6)] == [start < most_measurements for start in range(6)]
