"""Stands in for the `forward` of a block's layers while it runs, so that no graph traces how weights are fetched.

A stand-in computes from the plain tensors that the host has put in its slot, which thereby are inputs of the graph.
With an empty slot the layer is opaque: it runs its own code outside the graph, exactly as in eager mode.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.current import current
from ..runtime.forwards import Forward, Swap, put_back
from ..runtime.torch_private import untraced
from .blocks import is_linear
from .opaque_layer import opaque_layer

NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)
SLOT = "sagepatch_slot"  # An attribute of a layer while its block runs, for code that reaches past its `forward`.
# Takes the layer, its input and the slot's inputs. It returns None for an input that it leaves to the layer.
Formula = Callable[..., Tensor | None]


class Slot:
    def __init__(self, layer: nn.Module, place: int) -> None:
        self.layer, self.place, self.layer_class = layer, place, type(layer)
        self.forward: Forward = layer.forward  # Its own.
        self.after_activation: Forward | None = None  # The host's function for it and an activation of its input.
        self.stays_opaque = False  # A pack's code may change it while its block runs, or has done so in mid-run.
        self.formula: Formula | None = None
        self.inputs: tuple[Any, ...] = ()

    def may_use_op(self) -> bool:
        """While tracing. What a pack's code has just set on the layer exists only once the graph has ended."""
        functions = (getattr(self.layer, name, None) for name in ("weight_function", "bias_function"))
        return not (self.stays_opaque and any(functions))


class Weights:
    """Fills the slots of one block for the length of each call. This one leaves every layer opaque."""

    def fetch(self) -> None:
        """If it raises, it has cleared up."""

    def release(self) -> None:
        pass


@untraced
def _outside_graph(own: list[Forward], /, *args: Any, **kwargs: Any) -> Any:
    return own[0](*args, **kwargs)


def _stand_in(slot: Slot) -> Forward:
    """A function, since Dynamo guards any other `forward` by its identity."""
    layer, place = slot.layer, slot.place
    width = layer.out_features if is_linear(layer) else None
    if width is None and not isinstance(layer, NORMS):  # Its output's shape is unknown, so the graph must break.
        return torch.compiler.disable(slot.forward)
    # A pack may wrap this stand-in and go on calling it. In a list, since older torch guards each function of a
    # closure by its identity, even an unused one.
    own = [slot.forward]

    def forward(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs):
            if slot.formula is not None and (out := slot.formula(slot.layer, x, *slot.inputs)) is not None:
                # This fixes the width in the graph, where `shapes` at `dynamic` would leave it open.
                assert width is None or out.shape[-1] == slot.layer.out_features
                return out
            if torch.compiler.is_dynamo_compiling() and slot.may_use_op():
                return opaque_layer(x, place, x.shape[-1] if width is None else width)
        return _outside_graph(own, x, *args, **kwargs)

    return forward


def _swap(slot: Slot) -> Swap:
    return vars(slot.layer), vars(slot.layer).get("forward"), _stand_in(slot)


class StandIns:
    """Those of one block, as a context around each of its calls."""

    def __init__(self, layers: Sequence[nn.Module], weights_for: Callable[[list[Slot]], Weights]) -> None:
        self.slots = [Slot(layer, place) for place, layer in enumerate(layers)]
        self._weights = weights_for(self.slots) if layers else None
        self._swaps = list(map(_swap, self.slots))
        self.are_in_place = False

    def __enter__(self) -> None:
        for slot, (attributes, earlier, _) in zip(self.slots, self._swaps, strict=True):
            if attributes.get("forward") is not earlier or type(slot.layer) is not slot.layer_class:
                slot.stays_opaque, slot.forward, slot.layer_class = True, slot.layer.forward, type(slot.layer)
                self._swaps[slot.place] = _swap(slot)
        if self._weights:
            self._weights.fetch()
        self._outer, current.hidden_layers, self.are_in_place = current.hidden_layers, self.slots, True
        for slot, (attributes, _, stand_in) in zip(self.slots, self._swaps, strict=True):
            attributes["forward"], attributes[SLOT] = stand_in, slot

    def __exit__(self, *_: object) -> None:
        put_back(self._swaps)
        for slot in self.slots:
            del vars(slot.layer)[SLOT]
            slot.formula, slot.inputs = None, ()
        current.hidden_layers, self._outer, self.are_in_place = self._outer, (), False
        if self._weights:
            self._weights.release()
