"""A small trained Wan that paints three photographs, and what stands in for its text encoder and its VAE.

The photographs come with scikit-image: the cat by Stefan van der Walt (CC0), the coffee by Rachel Michetti, courtesy of
Pikolo Espresso Bar (CC0), and the rocket by SpaceX (public domain).
"""

import math
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

WEIGHTS = Path(__file__).with_name("tiny-wan.safetensors")
PROMPTS = ("cat", "coffee", "rocket")
PIXELS, PATCH = 256, 4
LATENT = (16, 1, PIXELS // PATCH, PIXELS // PATCH)  # Wan makes 1,024 tokens of it.
TEXT_TOKENS, TEXT_WIDTH = 8, 64


def encode_prompt(prompt: str) -> Tensor:
    """(tokens, width): a one-hot token for each letter."""
    letters = torch.tensor([ord(letter) % TEXT_WIDTH for letter in prompt.ljust(TEXT_TOKENS)])
    return functional.one_hot(letters, TEXT_WIDTH) * TEXT_WIDTH**0.5


def _basis() -> tuple[Tensor, Tensor]:
    """The 16 lowest cosines of a patch, ten of brightness and six of colour, and a gain that evens out their sizes."""
    index = torch.arange(PATCH)
    cosines = functional.normalize(torch.cos(math.pi * index[:, None] * (index + 0.5) / PATCH))
    colours = functional.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
    kept = [(c, y, x) for c, orders in enumerate((4, 2, 2)) for y in range(orders) for x in range(orders - y)]
    filters = torch.stack([torch.einsum("c,y,x->cyx", colours[c], cosines[y], cosines[x]) for c, y, x in kept])
    gains = torch.tensor([2.0 if y + x else 0.5 for _, y, x in kept])
    return filters, gains.view(-1, 1, 1, 1)


def encode(pictures: Tensor) -> Tensor:
    """From (batch, 3, height, width) in 0 to 1, to Wan's (batch, 16, 1, height / 4, width / 4)."""
    filters, gains = _basis()
    return functional.conv2d(pictures * 2 - 1, (filters * gains).to(pictures), stride=PATCH).unsqueeze(2)


def decode(latents: Tensor) -> Tensor:
    filters, gains = _basis()
    centred = functional.conv_transpose2d(latents.squeeze(2), (filters / gains).to(latents), stride=PATCH)
    return ((centred + 1) / 2).clamp(0, 1)


def psnr(picture: Tensor, reference: Tensor) -> float:
    """In decibels; infinite for equal pictures."""
    return float(-10 * (picture - reference).square().mean().log10())
