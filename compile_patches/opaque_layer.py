"""The custom op behind which a layer runs its own `forward`, for weights that cannot be inputs of a graph.

The graph names a layer only by its place in the block, so all blocks of a kind share it, with no graph break.
"""

import torch
from torch import Tensor

from ..runtime.current import current


def _run_layer(x: Tensor, place: int, width: int, activation: str | None = None) -> Tensor:
    if current.dry_run:
        return _without_weights(x, place, width)
    slot = current.hidden_layers[place]
    out = slot.forward(x) if activation is None else slot.after_activation(slot.layer, x, activation)
    if out.dtype != x.dtype or out.shape != (*x.shape[:-1], width):
        raise TypeError(f"a layer turned {x.dtype} {tuple(x.shape)} into {out.dtype} {tuple(out.shape)}")
    # The compiler reuses both buffers, so they must be two.
    shared = out.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()
    return out.clone(memory_format=torch.contiguous_format) if shared else out.contiguous()


def _without_weights(x: Tensor, place: int, width: int) -> Tensor:
    """What a layer gives in a dry run: bounded, different for each layer, and dependent on every channel."""
    out = x.new_zeros((*x.shape[:-1], width))
    for source in x.split(width, -1):
        for target in out.split(source.shape[-1], -1):
            target += source[..., : target.shape[-1]]
    return out.mul_(1 / (1 + place % 5)).tanh_()


opaque_layer = torch.library.custom_op("sagepatch::opaque_layer", _run_layer, mutates_args=())
# Past `custom_op`'s four wrappers, which would cost Flux's 300 layers a twentieth of a step on a slow CPU.
_library = torch.library.Library("sagepatch", "IMPL")
for _device_key in ("CPU", "CUDA"):
    _library.impl("opaque_layer", _run_layer, _device_key)


@opaque_layer.register_fake
def _(x: Tensor, place: int, width: int, activation: str | None = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))
