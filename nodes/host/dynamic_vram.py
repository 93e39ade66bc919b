"""All that knows the inside of ComfyUI's pager: short ways through a hidden linear layer, and clearing up a fetch.

The short ways spare the pager, which takes longer than launching the product, and torch's slow cast from fp8. One is
for finished weights on the GPU. The other is for weights without room there, and uses the host's streams and buffers.
The file is optional: if it cannot be imported, the host's own code serves every layer.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import comfy.memory_management
import comfy.model_management
import comfy.ops
import comfy.pinned_memory
import comfy_aimdo.torch
import torch
from comfy_aimdo import model_vbar
from torch import Tensor, nn

from ...attention.backends.base import on_device_of
from ...runtime.current import one_off
from ...runtime.forwards import Forward
from . import weight_fetchers

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
PATCHERS = ("weight_lowvram_function", "bias_lowvram_function")


def patchers_of(layer: nn.Module) -> dict[str, Any]:
    """What adds the LoRAs to a layer's weights as they are fetched."""
    return {name: patcher for name in PATCHERS if (patcher := getattr(layer, name, None)) is not None}


def forget_unfinished_fetches(model: nn.Module) -> None:
    """After an error the host would take what is left for a prefetch. It marks pages as loaded before their LoRA."""
    layer: Any
    for layer in model.modules():
        if (left := vars(layer).pop("_prefetch", None)) is not None:
            layer._v_signature = None
            for patcher in patchers_of(layer).values():
                patcher.clear_prepared()
            if left["signature"] is not None:
                model_vbar.vbar_unpin(layer._v)


class Shortcuts:
    """Those of one run. Each family of layers first has to give the host's very bits, since the pager is private."""

    def __init__(self) -> None:
        self._agrees: dict[object, bool] = {}
        self._fetcher = Fetcher()

    def through(self, layer: Any) -> Forward:
        if not _is_the_hosts_plain_linear(layer):
            return layer.forward
        family = (layer.weight.dtype, hasattr(layer, "_v"), *patchers_of(layer))
        return functools.partial(self._linear, layer, layer.forward, family)

    def _linear(self, layer: Any, own_forward: Forward, family: object, x: Tensor) -> Tensor:
        state = vars(layer)
        if layer.weight_function or layer.bias_function or "_prefetch" in state:
            return own_forward(x)
        comfy.ops.run_every_op()
        paged_out = "_v" in state and state.get("_v_signature") is None
        shortcut, family = self._from_paged_weights if paged_out else _from_resident_weights, (family, paged_out)
        if (agrees := self._agrees.get(family)) is None:
            return self._on_trial(functools.partial(shortcut, layer), own_forward, family, x)
        out = shortcut(layer, x) if agrees else None
        return own_forward(x) if out is None else out

    def _from_paged_weights(self, layer: Any, x: Tensor) -> Tensor | None:
        """None if there is room for them now, or the host has more to do than to copy them."""
        if layer.weight.is_cuda or not _pages_to(x):
            return None
        if model_vbar.vbar_fault(layer._v) is not None:
            model_vbar.vbar_unpin(layer._v)
            return None
        with self._fetcher.fetched(layer, x.device) as places:
            if places is None:
                return None
            weight, bias = _cast_like(x, places.weight, places.bias)
            return nn.functional.linear(x, places.patched("weight", weight), places.patched("bias", bias))

    def _on_trial(self, shortcut: Forward, own_forward: Forward, family: object, x: Tensor) -> Tensor:
        try:
            out = shortcut(x)
        except Exception:  # A Triton that cannot compile, or another pager. The layer's own error comes again below.
            out, self._agrees[family] = None, False
        if out is None:
            return own_forward(x)
        with one_off():
            expected = own_forward(x)
            self._agrees[family] = _same_bits(out, expected)
            return out if self._agrees[family] else expected


def _is_the_hosts_plain_linear(layer: Any) -> bool:
    plain = comfy.ops.disable_weight_init.Linear
    functions = (plain.forward, plain.forward_comfy_cast_weights, weight_fetchers.hosts_fetcher())
    return (
        all(getattr(function, "__globals__", None) is vars(comfy.ops) for function in functions)
        and getattr(layer.forward, "__func__", None) is plain.forward
        and getattr(layer.forward_comfy_cast_weights, "__func__", None) is plain.forward_comfy_cast_weights
        and layer.comfy_cast_weights
        and type(layer.weight) in (Tensor, nn.Parameter)
    )


def _from_resident_weights(layer: Any, x: Tensor) -> Tensor | None:
    """None if the host has anything to fetch or to patch."""
    state = vars(layer)
    if (pages := state.get("_v")) is None:
        return _product(x, layer.weight, layer.bias)
    if "_v_weight" not in state or layer.weight.is_cuda:
        return None
    if (signature := model_vbar.vbar_fault(pages)) is None:
        return None
    try:
        resident = model_vbar.vbar_signature_compare(signature, state["_v_signature"])
        return _product(x, state["_v_weight"], state.get("_v_bias")) if resident else None
    finally:
        model_vbar.vbar_unpin(pages)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if weight.device != x.device or (bias is not None and bias.device != x.device):
        return None
    return nn.functional.linear(x, *_cast_like(x, weight, bias))


def _cast_like(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if bias is None or bias.dtype == weight.dtype:
        if weight.dtype == x.dtype:
            return weight, bias
        if weight.dtype in FP8_DTYPES and weight.is_contiguous() and _runs_triton(x):
            with on_device_of(x):
                return _widening().widened(weight, bias, x.dtype)
    return weight.to(x.dtype), None if bias is None else bias.to(x.dtype)


def _pages_to(x: Tensor) -> bool:
    """The host pages to the current GPU only."""
    return x.is_cuda and x.get_device() == torch.cuda.current_device()


def _runs_triton(x: Tensor) -> bool:
    """Compiled blocks on a GPU need it anyway."""
    return x.is_cuda


@functools.cache
def _widening() -> Any:
    from . import fp8_widening

    return fp8_widening


def _same_bits(ours: Tensor, theirs: Tensor) -> bool:
    alike = ours.dtype == theirs.dtype and ours.shape == theirs.shape
    return alike and torch.equal(ours.contiguous().view(torch.uint8), theirs.contiguous().view(torch.uint8))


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
