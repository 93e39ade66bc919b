"""Which of ComfyUI's layers can have their weights as inputs of a graph, and as which plain tensors."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import comfy.ops
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

from ...attention.backends.base import on_device_of
from ...compile_patches.stand_ins import Formula
from .products import formulas

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
HALF_DTYPES = (torch.float16, torch.bfloat16)
FP8_LAYOUTS = ("TensorCoreFP8Layout", "TensorCoreFP8E4M3Layout", "TensorCoreFP8E5M2Layout")
INT8_LAYOUT = "TensorWiseINT8Layout"
MIXED_LINEAR = "mixed_precision_ops.<locals>.MixedPrecisionOps.Linear"
# By the name of the function that computes the layer in ComfyUI.
FORMULAS: dict[str, Formula] = {
    "disable_weight_init.Linear": formulas.linear,
    "disable_weight_init.LayerNorm": formulas.layer_norm,
    "disable_weight_init.RMSNorm": formulas.rms_norm,
    "disable_weight_init.GroupNorm": formulas.group_norm,
    MIXED_LINEAR: formulas.linear,
}
# Those of Kitchen's settings for a quantised tensor that our formulas follow. Any other must be off.
KNOWN_SETTINGS = frozenset({"scale", "orig_dtype", "orig_shape", "is_weight", "convrot", "convrot_groupsize"})
Filling = tuple[Formula | None, tuple[Any, ...]]


class Format(NamedTuple):
    unpack: Callable[[Any, Tensor | None], Filling]  # From the weight and bias on the card to what a slot holds.
    request: dict[str, Any]  # What `cast_bias_weight` is asked for.
    stored_bytes: int
    widened_bytes: int = 0  # Of the copy, if the weight is widened before the graph.


def format_of(layer: Any, device: torch.device, lora_dtype: torch.dtype | None) -> Format | None:
    """None for a layer that stays opaque. `lora_dtype` is given if LoRAs are added as the weights are fetched."""
    if (formula := FORMULAS.get(_computed_by(layer))) is None or _has_more_to_do(layer):
        return None
    weight = layer.weight
    count = weight.numel()
    if type(weight) in (Tensor, nn.Parameter):
        if getattr(layer, "layout_type", None) is not None:
            return None
        stored, dtype = _stored_dtype(weight), lora_dtype
        if stored == torch.float32 and dtype not in (None, stored):
            # ComfyUI adds a LoRA in the input's dtype, which for such a layer could be either.
            if any(getattr(layer, f"{name}_lowvram_function", None) for name in ("weight", "bias")):
                return None
            dtype = None
        sizes = stored.itemsize * count, dtype.itemsize * count if dtype and dtype != stored else 0
        return Format(functools.partial(_stored, formula, dtype), {"dtype": dtype, "bias_dtype": dtype}, *sizes)
    if type(weight) is not QuantizedTensor or _computed_by(layer) != MIXED_LINEAR or not _is_as_stored(weight):
        return None
    request = {"dtype": weight.dtype, "bias_dtype": lora_dtype, "compute_dtype": lora_dtype}
    in_16_bits = layer._full_precision_mm or getattr(layer, "comfy_force_cast_weights", False)
    if weight._layout_cls in FP8_LAYOUTS and in_16_bits:
        return Format(functools.partial(_stored, formula, lora_dtype), request, count, 2 * count if lora_dtype else 0)
    request["want_requant"] = True
    if weight._layout_cls == INT8_LAYOUT and not in_16_bits:
        return Format(functools.partial(_int8, lora_dtype), request, count)
    if weight._layout_cls in FP8_LAYOUTS and _has_fp8_product(weight):
        given = getattr(layer, "input_scale", None)
        scale = torch.ones((), device=device) if given is None else given.detach().to(device, torch.float32)
        return Format(functools.partial(_fp8, lora_dtype, scale.reshape(()), given is None), request, count)
    return None


def _computed_by(layer: nn.Module) -> str:
    """The class of ComfyUI's whose own methods compute the layer, if no pack has replaced any."""
    owners = set()
    for name in ("forward", "forward_comfy_cast_weights", "_forward"):
        if (method := getattr(layer, name, None)) is not None:
            function = getattr(method, "__func__", None)
            if getattr(function, "__globals__", None) is not vars(comfy.ops) or method.__self__ is not layer:
                return ""
            owners.add(function.__qualname__.rpartition(".")[0])  # type: ignore[union-attr]
    return owners.pop() if len(owners) == 1 else ""


def _has_more_to_do(layer: nn.Module) -> bool:
    return getattr(layer, "pre_quant_scale", None) is not None or getattr(layer, "comfy_force_forward", False)


def _stored_dtype(weight: Tensor) -> torch.dtype:
    """The pager first rounds a file's weights to the dtype that the loader was asked for."""
    return getattr(weight, "_model_dtype", weight.dtype)


def _is_as_stored(weight: Any) -> bool:
    """Not transposed, tiled or the like."""
    settings = vars(weight._params)
    return all(settings[name] is None or settings[name] is False for name in settings.keys() - KNOWN_SETTINGS)


def _has_fp8_product(weight: Any) -> bool:
    is_aligned = weight.shape[0] % 16 == weight.shape[1] % 16 == 0
    return weight._qdata.dtype == torch.float8_e4m3fn and weight.dtype in HALF_DTYPES and is_aligned


def _stored(formula: Formula, dtype: torch.dtype | None, weight: Any, bias: Tensor | None) -> Filling:
    return formula, (_plain(weight, dtype), _plain(bias, dtype))


def _plain(x: Any, dtype: torch.dtype | None) -> formulas.Weight:
    """With a LoRA, a weight without room on the card arrives in `dtype`. So that one graph serves, all then do."""
    if x is None:
        return None
    if type(x) is QuantizedTensor:
        if dtype is not None:
            return x.to(dtype).dequantize() if x.dtype != dtype else x.dequantize()
        return formulas.Fp8(x._qdata.view(torch.uint8), x._qdata.dtype, x._params.scale)
    if x.dtype not in FP8_DTYPES:
        return x if dtype is None or x.dtype == dtype else x.to(dtype)
    if dtype is None:
        return formulas.Fp8(x.view(torch.uint8), x.dtype, None)
    if not (x.is_cuda and x.is_contiguous()):
        return x.to(dtype)
    with on_device_of(x):
        return _widening().widened(x, dtype)


def _int8(dtype: torch.dtype | None, weight: Any, bias: Tensor | None) -> Filling:
    if type(weight) is not QuantizedTensor or not _is_as_stored(weight):
        return None, ()
    settings = weight._params
    group = settings.convrot_groupsize if settings.convrot else 0
    return formulas.rotated_int8_linear, (weight._qdata, _plain(bias, dtype), settings.scale, group, weight.dtype)


def _fp8(dtype: torch.dtype | None, input_scale: Tensor, is_one: bool, weight: Any, bias: Tensor | None) -> Filling:
    if type(weight) is not QuantizedTensor:
        return None, ()
    scale = weight._params.scale
    scales = scale.reshape(()) if scale.ndim else scale, input_scale, is_one
    return formulas.fp8_linear, (weight._qdata, _plain(bias, dtype), scales, weight.dtype)


@functools.cache
def _widening() -> Any:
    """Imported late, since it needs Triton."""
    from .products import fp8_widening

    return fp8_widening
