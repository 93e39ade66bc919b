"""diffusers' context parallelism under torchrun: real processes over gloo, our Triton kernel in the interpreter."""

import os

import numpy
import pytest
import torch
from PIL import Image

from engines.small_flux import CALLS, TOLERANCE
from engines.torchrun import RANK_SCRIPT, TESTS, assert_served, launch, outcomes
from support.tensors import DEVICE, bound

pytestmark = pytest.mark.skipif(
    DEVICE.type != "cpu" or os.name != "posix", reason="the ranks are forked, and run the kernel in the interpreter"
)
EXAMPLE = TESTS.parent / "example_workflows" / "diffusers_multi_gpu.py"
RANKS, STEPS = {"ring": 2, "ulysses": 2, "both": 4}, {"ring": 2, "ulysses": 1, "both": 2}
every_layout = pytest.mark.parametrize("layout", RANKS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    example = [EXAMPLE, folder / "model", "a fox", "--steps=2", "--size=32"]
    jobs = [
        (2, RANK_SCRIPT, folder, "cpu", "carried"),
        (4, RANK_SCRIPT, folder, "cpu"),
        (1, TESTS / "engines" / "small_pipeline.py", folder / "model"),
        (1, *example, "--backend=native", "--output=alone.png"),
        (2, *example, "--backend=native", "--output=ring.png", "--ring=2"),
    ]
    launch(folder, jobs, SAGEPATCH_CACHE=str(folder / "cache"))
    return folder


def assert_refused(found, words):
    assert all(outcome.get("raised", "").startswith("BadInputError") for outcome in found), found
    assert all(words in outcome["raised"] for outcome in found), found


@every_layout
def test_bare_attention_with_unequal_k_means(folder, layout):
    assert_served(outcomes(folder, RANKS[layout], f"bare {layout}"), "triton_int8", STEPS[layout], bound("triton_int8"))


@every_layout
def test_a_small_flux(folder, layout):
    assert_served(outcomes(folder, RANKS[layout], f"flux {layout}"), "triton_int8", CALLS * STEPS[layout], TOLERANCE)


@pytest.mark.parametrize("layout", ["ring", "ulysses"])
def test_a_block_compiles_whole_and_once(folder, layout):
    assert_served(outcomes(folder, 2, f"compiled {layout}"), "triton_int8", 2 * CALLS * STEPS[layout], TOLERANCE)


@pytest.mark.parametrize("layout", ["ring", "ulysses"])
def test_fp8_with_the_collectives_carried_as_on_a_shared_card(folder, layout):
    assert_served(outcomes(folder, 2, f"carried {layout} triton_fp8"), "triton_fp8", STEPS[layout], bound("triton_fp8"))


@every_layout
def test_fewer_key_heads(folder, layout):
    found = outcomes(folder, RANKS[layout], f"fewer key heads {layout}")
    assert_served(found, "native", STEPS[layout], bound("native"))


@every_layout
@pytest.mark.parametrize(
    ("case", "backend", "reason"), [("no lse", "no_lse", "returns no LSE"), ("wrong lse", "base_2", "LSE was wrong")]
)
def test_a_ring_admits_only_a_verified_lse(folder, layout, case, backend, reason):
    found = outcomes(folder, RANKS[layout], f"{case} {layout}")
    assert_served(found, backend if layout == "ulysses" else "native", STEPS[layout], bound("native"))
    assert all((reason in str(outcome["passed_over"])) == (layout != "ulysses") for outcome in found)


def test_uneven_shards(folder):
    assert_served(outcomes(folder, 2, "uneven ring"), "triton_int8", 2, bound("triton_int8"))
    assert_served(outcomes(folder, 2, "uneven ulysses"), "native", 1, bound("native"))
    assert_served(outcomes(folder, 2, "three heads ring"), "native", 2, bound("native"))


def test_ulysses_honours_a_mask_over_each_ranks_keys(folder):
    assert_served(outcomes(folder, 2, "split mask"), "native", 1, bound("native"))


@pytest.mark.parametrize(
    ("ranks", "case", "cure"),
    [
        (2, "mask ring", "Use ulysses_degree alone"),
        (4, "mask both", "Use ulysses_degree alone"),
        (2, "mask by head", "Leave the mask out"),
        (2, "local square mask", "Leave the mask out"),
        (2, "mask ulysses", "Leave the mask out"),
        (4, "uneven whole mask", "Leave the mask out"),
        (4, "uneven split mask", "Turn ulysses_anything off"),
        (2, "three heads ulysses", "does not divide the model's 3 heads"),
        (4, "three heads both", "does not divide the model's 3 heads"),
        *((ranks, f"causal {layout}", "Run this model on one GPU") for layout, ranks in RANKS.items()),
    ],
)
def test_what_diffusers_cannot_honour_is_refused_on_every_rank(folder, ranks, case, cure):
    assert_refused(outcomes(folder, ranks, case), cure)


def test_ranks_select_without_collectives_and_share_a_cache(folder):
    found = outcomes(folder, 4, "shared cache")
    assert found[0]["alone"]["measuring_seconds"] > 0
    assert any(outcome["together"]["measuring_seconds"] > 0 for outcome in found)
    for outcome in found:
        assert not outcome["together"]["passed_over"]
        assert [report["measuring_seconds"] for report in outcome["restarted"]] == [0, 0]
    assert not [*folder.glob("cache/crashes/*.json"), *folder.glob("cache/**/*.tmp")]


def test_the_example_draws_the_same_picture_on_two_ranks(folder):
    alone, ring = (torch.tensor(numpy.array(Image.open(folder / f"{name}.png"))).float() for name in ("alone", "ring"))
    assert not torch.equal(ring, alone)  # Merging the shards rounds differently, so they were split.
    assert (ring - alone).norm() < 0.05 * (alone - alone.mean((0, 1))).norm()
