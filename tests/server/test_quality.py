"""The main job on the small trained model, through a real server, by the PSNR of its pictures."""

import itertools
import json

import pytest
import torch

from sagepatch.cli import main
from sagepatch.cli.demo.model import PROMPTS, decode, encode, psnr
from sagepatch.cli.demo.painting import paint
from sagepatch.cli.harness.server import Server, device_flags
from sagepatch.cli.harness.workflows import attention_node, compile_node, keep_node, trial_attention_node

ANOTHER_PICTURE, THE_SAME_PICTURE = 20, 35  # Decibels.
STEPS = 20 if torch.cuda.is_available() else 2  # A step takes Triton's interpreter many seconds.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), device_flags()) as running:
        yield running


def test_the_linear_map_keeps_a_smooth_picture():
    picture = torch.nn.functional.interpolate(torch.rand(1, 3, 16, 16), size=256, mode="bilinear")
    assert encode(picture).shape == (1, 16, 1, 64, 64) and psnr(decode(encode(picture)), picture) > 45


def test_the_seed_and_the_prompt_both_change_the_picture(server):
    choices = [*((prompt, 1) for prompt in PROMPTS), ("coffee", 2)]
    pictures = [paint(server, [], prompt, seed, steps=6).latent for prompt, seed in choices]
    assert all(psnr(one, other) < ANOTHER_PICTURE for one, other in itertools.combinations(pictures, 2))
    red_over_blue = [float(picture[0, 0].mean() - picture[0, 2].mean()) for picture in pictures]
    assert [lead > 0 for lead in red_over_blue] == [True, True, False, True]  # Only the rocket stands in the dusk.


def test_our_kernel_in_compiled_blocks_paints_stocks_picture(server):
    rows = [], [trial_attention_node("zeroed")], [attention_node(backend="triton_int8"), compile_node(), keep_node()]
    stock, zeroed, ours = (paint(server, patches, "cat", 1, STEPS) for patches in rows)
    assert ours.attention["calls"] == {"triton_int8": 10 * STEPS}
    assert (ours.compile["compiled_calls"], ours.compile["eager_calls"]) == (5 * STEPS, 0)
    assert psnr(zeroed.latent, stock.latent) < ANOTHER_PICTURE < THE_SAME_PICTURE < psnr(ours.latent, stock.latent)


def test_the_benchmarks_table(tmp_path, capsys):
    options = ["--rows", "native", "attention-zeroed", "--seeds", "2", "--steps", "2"]
    assert main(["bench", "--table", "quality", *options, "--json", str(tmp_path / "figures.json")]) == 0
    native, zeroed = json.loads((tmp_path / "figures.json").read_text())["quality"]["rows"].values()
    assert native["attention"]["calls"] == {"native": 40} and len(set(zeroed["psnr"])) == 2
    assert max(zeroed["psnr"]) < ANOTHER_PICTURE < THE_SAME_PICTURE < min(native["psnr"])
    assert f"{min(zeroed['psnr']):.1f}" in capsys.readouterr().out
