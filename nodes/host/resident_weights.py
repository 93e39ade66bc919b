"""A short way through a hidden linear layer whose finished weights are already on the GPU.

It spares the host's pager, which takes longer than launching the product, and torch's slow cast from fp8.
"""

import functools
from typing import Any

import comfy.ops
import torch
from comfy_aimdo import model_vbar
from torch import Tensor, nn

from ...attention.backends.base import on_device_of
from ...compile_patches.forwards import Forward
from . import allocation_recorder, paged_loras, weight_paging

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


class Shortcuts:
    """Those of one run. Each sort of layer first has to give the host's very bits, since the pager is private."""

    def __init__(self) -> None:
        self._agrees: dict[object, bool] = {}

    def through(self, layer: Any) -> Forward:
        if not _is_the_hosts_plain_linear(layer):
            return layer.forward
        sort = (layer.weight.dtype, hasattr(layer, "_v"), *paged_loras.patchers_of(layer))
        return functools.partial(self._linear, layer, layer.forward, sort)

    def _linear(self, layer: Any, own_forward: Forward, sort: object, x: Tensor) -> Tensor:
        if (agrees := self._agrees.get(sort)) is None:
            return self._on_trial(layer, own_forward, sort, x)
        out = _from_resident_weights(layer, x) if agrees else None
        return own_forward(x) if out is None else out

    def _on_trial(self, layer: Any, own_forward: Forward, sort: object, x: Tensor) -> Tensor:
        try:
            out = _from_resident_weights(layer, x)
        except Exception:  # A Triton that cannot compile. An error of the layer's own comes again below.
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
    if layer.weight_function or layer.bias_function or "_prefetch" in state:
        return None
    comfy.ops.run_every_op()
    if (pages := state.get("_v")) is None:
        return _product(x, layer.weight, layer.bias)
    if state.get("_v_signature") is None or "_v_weight" not in state or layer.weight.is_cuda:
        return None
    if (signature := model_vbar.vbar_fault(pages)) is None:
        return None
    try:
        resident = model_vbar.vbar_signature_compare(signature, state["_v_signature"])
        return _product(x, state["_v_weight"], state.get("_v_bias")) if resident else None
    finally:
        model_vbar.vbar_unpin(pages)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if weight.device != x.device or (bias is not None and (bias.device != x.device or bias.dtype != weight.dtype)):
        return None
    if weight.dtype == x.dtype:
        return nn.functional.linear(x, weight, bias)
    if weight.dtype not in FP8_DTYPES or not weight.is_contiguous() or not _runs_triton(x):
        return None
    with on_device_of(x):
        return nn.functional.linear(x, *_widening().widened(weight, bias, x.dtype))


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
