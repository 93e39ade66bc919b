"""Fetches a linear layer's weights that have no room on the GPU, by the host's own streams, buffers and pinned copies.

The host works out anew at each call where everything goes, which takes longer than the copies and the product together.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import comfy.memory_management
import comfy.model_management
import comfy.pinned_memory
import comfy_aimdo.torch
import torch
from torch import Tensor, nn

from .paged_loras import patchers_of


class Places(NamedTuple):
    """Where one layer's data lie in one of the host's buffers."""

    patchers: dict[str, Any]
    entries: list[object]  # What they held then.
    targets: list[Tensor]  # Bytes: the weight with the bias, then each patcher's tensors.
    weight: Tensor
    bias: Tensor | None
    patches: dict[str, Any]  # Each patcher's, with their tensors in the buffer.

    def is_for(self, patchers: dict[str, Any]) -> bool:
        return self.patchers == patchers and list(map(id, self.entries)) == list(map(id, _entries_of(patchers)))

    def patched(self, name: str, x: Tensor | None) -> Any:
        """The weight or the bias, in the dtype of the product, with its LoRAs."""
        if x is None or (patcher := self.patchers.get(key := f"{name}_lowvram_function")) is None:
            return x
        patcher.prepared_patches = self.patches[key]
        try:
            return patcher(x)
        finally:
            patcher.clear_prepared()


class Fetcher:
    def __init__(self) -> None:
        # Weak, since the host frees a buffer's memory by dropping it.
        self._places: weakref.WeakKeyDictionary[Any, dict[nn.Module, Places]] = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def fetched(self, layer: Any, device: torch.device) -> Iterator[Places | None]:
        """For work that is queued inside the context. None if the host has yet to pin or to convert something."""
        patchers = patchers_of(layer)
        pins = [_pinned_copy(owner) for owner in (layer, *patchers.values())]
        ready = all(pin is not None for pin in pins) and _needs_no_conversion(layer)
        if not ready or (stream := comfy.model_management.get_offload_stream(device)) is None:
            yield None
            return
        buffer = comfy.model_management.get_aimdo_cast_buffer(stream, device)
        in_buffer = self._places.setdefault(buffer, {})
        if (places := in_buffer.get(layer)) is None or not places.is_for(patchers):
            places = in_buffer[layer] = _laid_out(layer, patchers, pins, buffer, device)
        with stream.as_context(stream):
            for target, pin in zip(places.targets, pins, strict=True):
                target.copy_(pin, non_blocking=True)
        computing = comfy.model_management.current_stream(device)
        computing.wait_stream(stream)
        try:
            yield places
        finally:
            stream.wait_stream(computing)  # Its next copy overwrites the buffer.


def _entries_of(patchers: dict[str, Any]) -> list[object]:
    return [entry for patcher in patchers.values() for entry in patcher.patches[patcher.key]]


def _pinned_copy(owner: Any) -> Any:
    """Asked for at each call: under pressure the host frees it, or gives it to another layer."""
    for subset in vars(owner).get("_pins", ()):
        if (pin := comfy.pinned_memory.get_pin(owner, subset=subset)) is not None:
            return pin
    return None


def _needs_no_conversion(layer: Any) -> bool:
    """The host first rounds a file's weights to the dtype that the loader was asked for."""
    return all(x is None or getattr(x, "_model_dtype", x.dtype) == x.dtype for x in (layer.weight, layer.bias))


def _laid_out(layer: Any, patchers: dict[str, Any], pins: list[Tensor], buffer: Any, device: torch.device) -> Places:
    sizes = [pin.nbytes for pin in pins]
    targets = list(comfy_aimdo.torch.aimdo_to_tensor(buffer.get(sum(sizes), 0), device).split(sizes))
    weight, bias = comfy.memory_management.interpret_gathered_like([layer.weight, layer.bias], targets[0])
    patches = {
        name: patcher.prepare(target, None, copy=False, commit=False)
        for (name, patcher), target in zip(patchers.items(), targets[1:], strict=True)
    }
    return Places(patchers, _entries_of(patchers), targets, weight, bias, patches)
