"""The custom op for a linear layer with int8 weights, whose input is rotated and quantised row by row."""

import comfy_kitchen
import torch
from torch import Tensor

from ....runtime.torch_private import untraced


def _by_kitchen(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, group: int, activation: str | None
) -> Tensor:
    rotation = {"convrot": True, "convrot_groupsize": group} if group else {}
    return comfy_kitchen.int8_linear(x.contiguous(), weight, scale, bias, x.dtype, **rotation, input_act=activation)


int8_linear = torch.library.custom_op("sagepatch::int8_linear", _by_kitchen, mutates_args=())
_library = torch.library.Library("sagepatch", "IMPL")
for _device_key in ("CPU", "CUDA"):  # Past `custom_op`'s own wrappers.
    _library.impl("int8_linear", untraced(_by_kitchen), _device_key)


@int8_linear.register_fake
def _(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))
