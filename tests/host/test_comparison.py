"""When the comparison names a winner. tests/frontend has the node itself."""

import time

import pytest
import torch

from sagepatch.nodes.host import comparison
from sagepatch.nodes.host.timed_sampling import Sampling
from support.host import random_models


@pytest.mark.parametrize(
    ("b", "words"),
    [
        ([0.5] * 8, "B is 2.00× as fast as A"),
        ([1.01] * 8, "equally fast"),
        ([0.1, 1.5] * 4, "too short to tell"),
        ([0.5] * 3, "too short to tell"),
    ],
)
def test_the_verdict(b, words):
    assert words in comparison._speed_verdict([1.0] * 8, b)


def test_slow_first_steps_do_not_count(wan):
    slow, calls = wan.model.clone(), []

    def slow_at_first(apply_model, arguments):
        calls.append(time.sleep(2 if len(calls) == 1 else 0))
        return apply_model(arguments["input"], arguments["timestep"], **arguments["c"])

    slow.set_model_unet_function_wrapper(slow_at_first)
    text, latent = random_models.random_inputs(wan.architecture)
    settings = {"seed": 1, "steps": 2, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    sampling = Sampling(positive=text, negative=text, latent_image=latent, **settings)
    with torch.inference_mode():  # As the host runs a node.
        cost_of_b = comparison.compare(wan.model, slow, sampling, None).text.splitlines()[1]
    assert float(cost_of_b.split()[1]) < 1500
