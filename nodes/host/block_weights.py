"""Fetches a block's weights before its graph runs, and puts them into the slots of its layers."""

from types import ModuleType
from typing import Any

import comfy.model_management
import torch
from torch import nn

from ...compile_patches.blocks import family_of
from ...compile_patches.stand_ins import Slot, Weights
from .weight_fetchers import after_activation, fetcher_is_comfyuis
from .weight_formats import Format, format_of

# The room for a block's weights in passing is taken from the weights that could stay on the card.
LARGEST_SHARE_OF_THE_CARD = 1 / 8


class ModelWeights:
    """What holds for all blocks of a model in one run, so that their graphs do not depend on what is loaded."""

    def __init__(self, network: nn.Module, device: torch.device, dtype: torch.dtype, pager: ModuleType | None) -> None:
        self.device, self.pager = device, pager
        layers = [module for module in network.modules() if getattr(module, "weight", None) is not None]
        self._opaque_families = {family_of(layer) for layer in layers if self._is_streamed(layer)}
        has_loras = pager is not None and any("_v" in vars(layer) and pager.has_loras(layer) for layer in layers)
        self._lora_dtype = dtype if has_loras else None
        self._room = comfy.model_management.get_total_memory(device) * LARGEST_SHARE_OF_THE_CARD

    def _is_streamed(self, layer: Any) -> bool:
        """Without dynamic VRAM, ComfyUI copies and patches such a layer in a buffer that holds only one."""
        has_functions = bool(getattr(layer, "weight_function", None) or getattr(layer, "bias_function", None))
        return has_functions or (self.pager is None if "_v" in vars(layer) else layer.weight.device != self.device)

    def for_block(self, slots: list[Slot]) -> Weights:
        for slot in slots:
            slot.after_activation = after_activation
        layers = [slot.layer for slot in slots if family_of(slot.layer) not in self._opaque_families]
        formats = {layer: self._format(layer) for layer in layers} if fetcher_is_comfyuis() else {}
        known = [(slot, known) for slot in slots if (known := formats.get(slot.layer))]
        paged = [each for slot, each in known if "_v" in vars(slot.layer)]
        in_passing = sum(2 * each.stored_bytes + each.widened_bytes for each in paged)  # The pager has two buffers.
        return BlockWeights(known, self, is_too_large=in_passing > self._room)

    def _format(self, layer: nn.Module) -> Format | None:
        return format_of(layer, self.device, self._lora_dtype if "_v" in vars(layer) else None)


class BlockWeights(Weights):
    def __init__(self, formats: list[tuple[Slot, Format]], model: ModelWeights, is_too_large: bool) -> None:
        """The paged layers of a block that is too large stay opaque, unless they cost no room beyond a prefetch."""
        self._formats, self._is_too_large = formats, is_too_large
        self._device, self._pager = model.device, model.pager
        self._fetch: Any = None

    def fetch(self) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        device, paged = self._device, []
        for entry in self._formats:
            slot, state = entry[0], entry[0].layer.__dict__
            if slot.stays_opaque or state.get("weight_function") or state.get("bias_function"):
                continue
            weight, bias = state["_parameters"]["weight"], state["_parameters"].get("bias")
            if "_v" in state:
                if not self._is_too_large or ("_prefetch" in state and not entry[1].widened_bytes):
                    paged.append(entry)
            elif weight.device == device and (bias is None or bias.device == device):
                slot.formula, slot.inputs = entry[1].unpack(weight, bias)
        if paged:
            self._fetch_paged(paged)

    def _fetch_paged(self, paged: list[tuple[Slot, Format]]) -> None:
        pager: Any = self._pager
        fetch = pager.Fetch([slot.layer for slot, _ in paged], self._device)
        try:
            fetch.open()
            for slot, (unpack, request, _, _) in paged:
                slot.formula, slot.inputs = unpack(*pager.fetched_weights(slot.layer, self._device, request))
        except BaseException:
            fetch.close(finished=False)
            for slot, _ in self._formats:
                slot.formula, slot.inputs = None, ()
            raise
        self._fetch = fetch

    def release(self) -> None:
        fetch, self._fetch = self._fetch, None
        if fetch is not None:
            fetch.close()
