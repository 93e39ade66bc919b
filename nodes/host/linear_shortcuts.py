"""Short ways through a hidden linear layer: if its finished weights are on the GPU, and if they have no room there.

They spare the host's pager, which takes longer than launching the product, and torch's slow cast from fp8.
"""

import functools
from typing import Any

import comfy.ops
import torch
from comfy_aimdo import model_vbar
from torch import Tensor, nn

from ...attention.backends.base import on_device_of
from ...compile_patches.forwards import Forward
from . import allocation_recorder, paged_loras, paged_weights, weight_paging

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


class Shortcuts:
    """Those of one run. Each sort of layer first has to give the host's very bits, since the pager is private."""

    def __init__(self) -> None:
        self._agrees: dict[object, bool] = {}
        self._fetcher = paged_weights.Fetcher()

    def through(self, layer: Any) -> Forward:
        if not _is_the_hosts_plain_linear(layer):
            return layer.forward
        sort = (layer.weight.dtype, hasattr(layer, "_v"), *paged_loras.patchers_of(layer))
        return functools.partial(self._linear, layer, layer.forward, sort)

    def _linear(self, layer: Any, own_forward: Forward, sort: object, x: Tensor) -> Tensor:
        state = vars(layer)
        if layer.weight_function or layer.bias_function or "_prefetch" in state:
            return own_forward(x)
        comfy.ops.run_every_op()
        paged_out = "_v" in state and state.get("_v_signature") is None
        shortcut, sort = self._from_paged_weights if paged_out else _from_resident_weights, (sort, paged_out)
        if (agrees := self._agrees.get(sort)) is None:
            return self._on_trial(functools.partial(shortcut, layer), own_forward, sort, x)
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

    def _on_trial(self, shortcut: Forward, own_forward: Forward, sort: object, x: Tensor) -> Tensor:
        try:
            out = shortcut(x)
        except Exception:  # A Triton that cannot compile, or another pager. The layer's own error comes again below.
            out, self._agrees[sort] = None, False
        if out is None:
            return own_forward(x)
        with allocation_recorder.paused():
            expected = own_forward(x)
            self._agrees[sort] = _same_bits(out, expected)
            return out if self._agrees[sort] else expected


def _is_the_hosts_plain_linear(layer: Any) -> bool:
    plain = comfy.ops.disable_weight_init.Linear
    functions = (plain.forward, plain.forward_comfy_cast_weights, weight_paging.hosts_fetcher())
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
