"""ComfyUI's Train LoRA node behind ours, which have no backward pass."""

import pytest
import torch
from comfy_extras.nodes_train import TrainLoraNode

from support.host import Fixture, compiled, listening, patched, ran_compiled, random_models

SETTINGS = {
    "batch_size": 1, "steps": 2, "grad_accumulation_steps": 1, "learning_rate": 0.01, "rank": 2, "optimizer": "SGD",
    "loss_function": "MSE", "seed": 0, "training_dtype": "fp32", "lora_dtype": "fp32", "quantized_backward": False,
    "algorithm": "LoRA", "gradient_checkpointing": True, "checkpoint_depth": 1, "offloading": False,
    "existing_lora": "[None]", "bucket_mode": False,
}  # fmt: skip


def train(fixture, model, bypass):
    """The weights that start at zero, and our log."""
    torch.manual_seed(0)
    positive, latent = random_models.random_inputs(fixture.architecture)
    inputs = {"model": model, "latents": {"samples": latent["samples"].normal_()}, "positive": positive}
    inputs |= {**SETTINGS, "bypass_mode": bypass}
    with torch.inference_mode(), listening() as records:
        lora = TrainLoraNode.execute(**{name: [value] for name, value in inputs.items()})[0]
    learnt = torch.cat([weight.flatten() for name, weight in lora.items() if "lora_down" in name])
    return learnt, "\n".join(record.getMessage() for record in records)


@pytest.mark.parametrize("bypass", [False, True])
def test_it_learns_the_same_says_why_nothing_is_faster_and_leaves_sampling_compiled(graphs, bypass):
    wan = Fixture("wan")
    expected, _ = train(wan, wan.model, bypass)
    learnt, log = train(wan, compiled(patched(wan.model)), bypass)
    assert (learnt - expected).norm() < 1e-3 * expected.norm()
    assert "runs uncompiled, with the same result: it is being trained" in log and not graphs
    assert "Training needs gradients" in log and "--use-sage-attention" not in log
    assert ran_compiled(wan.sample(compiled(wan.model)))
