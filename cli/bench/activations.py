"""Q, K and V of a trained model: layer 5 of DINOv2-small, looking at ComfyUI's example picture."""

import functools
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...runtime.errors import describe
from ...runtime.storage import cache_folder
from ..comfyui import find_comfyui
from ..errors import CommandError

MODEL, LAYER, PIXELS = "facebook/dinov2-small", 5, 518


def dinov2_activations() -> tuple[Tensor, ...]:
    """NHD, in bf16. Kept in the cache folder, so that a machine without internet can be given the file."""
    path = cache_folder() / "dinov2.safetensors"
    if not path.exists():
        captured = _capture()
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(captured, path)
    tensors = load_file(path)
    return tensors["q"], tensors["k"], tensors["v"]


def dinov2() -> Any:
    try:
        from transformers import AutoModel

        return AutoModel.from_pretrained(MODEL)
    except (ImportError, OSError) as error:
        raise CommandError(
            f"{MODEL} could not be loaded ({describe(error)}). It needs transformers and the internet; "
            "or leave out --dinov2 and the sparse table."
        ) from error


def pixels_of(picture: Path | None, side: int) -> Tensor:
    """As the model takes them. The default is ComfyUI's example picture."""
    import numpy
    from PIL import Image

    try:
        image = Image.open(picture or find_comfyui() / "input" / "example.png").convert("RGB").resize((side, side))
    except OSError as error:
        raise CommandError(f"The picture cannot be read ({describe(error)}). Name a PNG or JPEG file.") from error
    pixels = torch.from_numpy(numpy.array(image)) / 255
    return ((pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(2, 0, 1)[None]


@torch.no_grad()
def _capture() -> dict[str, Tensor]:
    model = dinov2()
    captured: dict[str, Tensor] = {}

    def keep(letter: str, _module: object, _inputs: object, output: Tensor) -> None:
        captured[letter] = output.unflatten(2, (model.config.num_attention_heads, -1)).bfloat16()

    for name, module in model.named_modules():
        # The names differ between releases of transformers.
        if match := re.search(rf"layers?\.{LAYER}\..*\.(query|key|value|[qkv]_proj)$", name):
            module.register_forward_hook(functools.partial(keep, match[1][0]))
    model(pixels_of(None, PIXELS))
    return captured
