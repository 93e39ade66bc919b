"""All that knows the inside of ComfyUI's pager: having it fetch a block's weights at once, and clearing up a fetch.

That is ComfyUI's own protocol for the blocks that it prefetches, so its code copies the weights and adds the LoRAs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from comfy_aimdo import model_vbar
from torch import Tensor, nn

from ...runtime.held import held_attribute

PATCHERS = ("weight_lowvram_function", "bias_lowvram_function")
_streams_in_use: list[Any] = []  # Their buffers hold weights of a block that is running.
_stream_getter = held_attribute(comfy.model_management, "get_offload_stream")


def has_loras(layer: nn.Module) -> bool:
    """Those that are added as its weights are fetched."""
    return any(getattr(layer, name, None) is not None for name in PATCHERS)


class Fetch:
    """Keeps the weights of some paged layers on the card, until it is closed."""

    def __init__(self, layers: Sequence[nn.Module], device: torch.device) -> None:
        """Layers that the model has prefetched stay the model's to release."""
        self._layers, self._device = [layer for layer in layers if "_prefetch" not in layer.__dict__], device
        self._stream = None

    def open(self) -> None:
        if self._layers:
            self._stream = comfy.ops.cast_modules_with_vbar(self._layers, None, self._device, None, True)
        if self._stream is not None:
            _streams_in_use.append(self._stream)
            comfy.model_management.sync_stream(self._device, self._stream)

    def close(self, finished: bool = True) -> None:
        if self._stream is not None:
            _streams_in_use.remove(self._stream)
            self._stream.wait_stream(comfy.model_management.current_stream(self._device))
        _release(self._layers, finished)


def fetched_weights(layer: Any, device: torch.device, request: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    """Once for each fetch: where a weight has no room, ComfyUI adds the LoRAs to its buffer every time it is asked."""
    state = layer.__dict__
    if state["_prefetch"]["resident"]:
        return state["_v_weight"], state["_v_bias"]
    return comfy.ops.cast_bias_weight(layer, device=device, offloadable=True, **request)[:2]


def _release(layers: Iterable[nn.Module], finished: bool) -> None:
    """The pager marks pages as loaded before it adds their LoRAs, so an unfinished fetch must be made anew."""
    for layer in layers:
        state = layer.__dict__
        if (fetch := state.pop("_prefetch", None)) is None:
            continue
        if not finished:
            state["_v_signature"] = None
        for name in PATCHERS:
            if state.get(name) is not None:
                state[name].clear_prepared()
        if fetch["signature"] is not None:
            model_vbar.vbar_unpin(state["_v"])


def forget_unfinished_fetches(model: nn.Module, device: torch.device) -> None:
    """After an error the host would take what is left for a prefetch. Call it once the card is idle.

    The buffers have grown to hold a block each, where stock's hold a layer, so they go too.
    """
    _release(model.modules(), finished=False)
    buffers = comfy.model_management.STREAM_AIMDO_CAST_BUFFERS
    for stream in [stream for stream in list(buffers) if stream.device == device]:
        del buffers[stream]


def buffers_protected() -> contextlib.AbstractContextManager[None]:
    """Surrounds a model call. A layer that is fetched while a block runs must not overwrite that block's weights."""
    return _stream_getter.held_at(_avoiding_streams_in_use(_stream_getter.unheld_value()))


@functools.cache
def _avoiding_streams_in_use(next_stream: Callable[..., Any]) -> Callable[..., Any]:
    """ComfyUI takes its streams in turn, each with one buffer. Given none, it allocates room for the weight."""

    def free_stream(*args: Any, **kwargs: Any) -> Any:
        for _ in range(2):
            if (stream := next_stream(*args, **kwargs)) is None or stream not in _streams_in_use:
                return stream
        return None

    return free_stream
