"""Hides a layer from the compiler behind one custom op, which runs the layer's own `forward`.

Weight paging, LoRA patching and dequantisation then happen outside the graph, exactly as in eager mode.
The graph names a layer only by its place in the block, so all blocks of a kind share it, with no graph break.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.current import current
from ..runtime.forwards import Forward, Swap, put_back
from .blocks import is_linear

NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)


def _run_layer(x: Tensor, place: int, width: int) -> Tensor:
    if current.dry_run:
        return _without_weights(x, place, width)
    out = current.hidden_layers[place](x)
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


_opaque_layer = torch.library.custom_op("sagepatch::opaque_layer", _run_layer, mutates_args=())
# Past `custom_op`'s four wrappers, which would cost Flux's 300 layers a twentieth of a step on a slow CPU.
_library = torch.library.Library("sagepatch", "IMPL")
for _device_key in ("CPU", "CUDA"):
    _library.impl("opaque_layer", _run_layer, _device_key)


@_opaque_layer.register_fake
def _(x: Tensor, place: int, width: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))


def _stand_in(layer: nn.Module, place: int) -> Forward:
    forward = layer.forward
    width = layer.out_features if is_linear(layer) else None
    if width is None and not isinstance(layer, NORMS):  # Its output's shape is unknown, so the graph must break.
        return torch.compiler.disable(forward)
    # In a list, since older torch guards each function of a closure by its identity, even an unused one.
    outside_graph = [torch.compiler.disable(forward)]

    def opaque_forward(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not torch.compiler.is_dynamo_compiling():
            return outside_graph[0](x, *args, **kwargs)
        return _opaque_layer(x, place, x.shape[-1] if width is None else width)

    return opaque_forward


class HiddenLayers:
    """Those of one block. They are hidden only while it runs, since a stand-in works nowhere else."""

    def __init__(self, layers: Sequence[nn.Module], forward_of: Callable[[nn.Module], Forward]) -> None:
        self._layers, self._forward_of = layers, forward_of
        self._forwards = [forward_of(layer) for layer in layers]
        self._swaps = [self._swap(place) for place in range(len(layers))]

    def _swap(self, place: int) -> Swap:
        layer = self._layers[place]
        return vars(layer), vars(layer).get("forward"), _stand_in(layer, place)

    def __enter__(self) -> None:
        for place, (attributes, earlier, _) in enumerate(self._swaps):
            if attributes.get("forward") is not earlier:  # A pack has changed it since the block last ran.
                self._forwards[place], self._swaps[place] = self._forward_of(self._layers[place]), self._swap(place)
        self._outer, current.hidden_layers = current.hidden_layers, self._forwards
        for attributes, _, stand_in in self._swaps:
            attributes["forward"] = stand_in

    def __exit__(self, *_: object) -> None:
        put_back(self._swaps)
        current.hidden_layers, self._outer = self._outer, ()
