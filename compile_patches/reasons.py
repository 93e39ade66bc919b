"""Tells the user why a kind of block is compiled, from what differs from the calls that its graphs have served."""

from collections.abc import Collection
from typing import NamedTuple

import torch

Shapes = tuple[torch.Size, ...]
NEW_FORMAT = "its weights come in another format"
NEW_SIZES = ("new batch size", "new resolution or prompt length", "the model also runs it at another size")


class Circumstances(NamedTuple):
    """Those of one block call."""

    model_inputs: Shapes  # The latent first.
    block_inputs: Shapes
    formats: tuple[object, ...]  # Of its layers' weights.
    patches: tuple[str, ...]

    @property
    def batch(self) -> tuple[int, ...]:
        return tuple(self.model_inputs[0][:1]) if self.model_inputs else ()


def reason_for(now: Circumstances, served: Collection[Circumstances], is_new_code: bool) -> str:
    def is_new(name: str) -> bool:
        return all(getattr(earlier, name) != getattr(now, name) for earlier in served)

    if not served:
        return "another node changed its code" if is_new_code else "first use"
    if is_new("block_inputs"):
        return NEW_SIZES[0 if is_new("batch") else 1 if is_new("model_inputs") else 2]
    if is_new("formats"):
        return NEW_FORMAT
    return "the workflow's patches changed" if is_new("patches") else "a patch or a value that it reads changed"
