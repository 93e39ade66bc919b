"""When the comparison names a winner. tests/frontend has the node itself."""

import time

import comfy.samplers
import pytest
import torch
from comfy_extras.nodes_custom_sampler import Guider_Basic, Noise_RandomNoise

from sagepatch.nodes.host import comparison
from sagepatch.nodes.host.timed_sampling import AsKSampler, WithGuider
from support.host import kept, listening, random_models
from support.planted import Planted


@pytest.mark.parametrize(
    ("b", "words"),
    [
        ([0.5] * 8, "B is 2.00× as fast as A"),
        ([1.01] * 8, "equally fast"),
        ([0.1, 1.5] * 4, "vary too much to tell"),
        ([0.34, 0.35, 0.37], "B is 2.83× as fast as A"),
        ([0.5], "too short to tell"),
    ],
)
def test_the_verdict(b, words):
    assert words in comparison._speed_verdict([1.0] * 8, b)


def test_steps_that_both_sides_skip_are_no_scatter():
    assert "B is 1.96× as fast" in comparison._speed_verdict([1.0, 0.02, 1.0, 0.02], [0.5, 0.02, 0.5, 0.02])


def test_slow_first_steps_do_not_count(wan):
    slow, calls = wan.model.clone(), []

    def slow_at_first(apply_model, arguments):
        calls.append(time.sleep(2 if len(calls) == 1 else 0))
        return apply_model(arguments["input"], arguments["timestep"], **arguments["c"])

    slow.set_model_unet_function_wrapper(slow_at_first)
    text, latent = random_models.random_inputs(wan.architecture)
    settings = {"seed": 1, "steps": 2, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    sides = (AsKSampler(model, text, text, latent, **settings) for model in (wan.model, slow))
    with torch.inference_mode():  # As the host runs a node.
        cost_of_b = comparison.compare(*sides, None).text.splitlines()[2]
    assert float(cost_of_b.split()[1]) < 1500


def compared_with_guiders(fixture, model_a, model_b):
    text, latent = random_models.random_inputs(fixture.architecture)
    sampler, sigmas, sides = comfy.samplers.sampler_object("euler"), torch.tensor([1.0, 0.6, 0.3, 0.0]), []
    for guider in map(Guider_Basic, (model_a, model_b)):
        guider.set_conds(text)
        sides.append(WithGuider(guider, Noise_RandomNoise(1), sampler, sigmas, latent))
    with torch.inference_mode():
        return comparison.compare(*sides, None)


@pytest.mark.parametrize("name", ["h3", "ltx-2"])
def test_latents_with_sound(small, name):
    fixture = small(name)
    changed = fixture.model.clone()
    changed.set_model_sampler_post_cfg_function(lambda step: step["denoised"] * 1.1)
    result = compared_with_guiders(fixture, fixture.model, changed)
    a, b = (latent["samples"].unbind() for latent in (result.latent_a, result.latent_b))
    assert [part.shape[1:] for part in a] == [fixture.architecture.latent, fixture.architecture.audio]
    a, b = (torch.cat([part.flatten() for part in parts]).double() for parts in (a, b))
    assert f"Latent error: {float((b - a).norm() / a.norm()):.3%} of A" in result.text and not torch.equal(a, b)


def test_under_the_launch_flag_a_is_stock(wan, plant, take_over):
    plant(Planted())
    take_over("planted")
    with listening() as records:
        compared_with_guiders(wan, kept(wan.model), kept(wan.model))
    served = [record.sagepatch["attention"]["calls"] for record in records if hasattr(record, "sagepatch")]
    assert served == [{"planted": 12}, {"planted": 18}]  # B's warm-up and B.
