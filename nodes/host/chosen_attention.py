"""Attention that somebody chose. Our node takes over from a dense kernel of ComfyUI's, and from nothing else."""

import inspect
import sys
from typing import Any

import comfy.ldm.modules.attention as host
import torch
from torch import Tensor, nn

from ...runtime.current import current
from . import hook
from .authors import author, is_trusted, model_files
from .default_attention import DENSE_METHODS, NAMES, Attention

OVERRIDE = "optimized_attention_override"
BACKEND_NODE, SPARSE_NODE = "Model Attention Backend", "Model Sparse Attention"


class TakenOver:
    """Stands in the place of an earlier Model Attention Backend, whose kernel runs whenever ours does not."""

    def __init__(self, earlier: Attention) -> None:
        self.earlier = earlier
        if hasattr(earlier, "container_function"):  # By which a kernel frees Q, K and V early.
            self.container_function = self._from_containers

    def __call__(self, default: Attention, *args: Any, **kwargs: Any) -> Tensor:
        if current.takes_over and not torch.is_grad_enabled():
            return hook.attention(*args, **kwargs)
        return self.earlier(default, *args, **kwargs)

    def _from_containers(self, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Tensor:
        if current.takes_over and not torch.is_grad_enabled():
            return hook.attention(q.take(), k.take(), v.take(), *args, **kwargs)
        return self.earlier.container_function(q, k, v, *args, **kwargs)  # type: ignore[attr-defined]


def take_over(options: dict[str, Any]) -> None:
    """In the transformer_options of our node's own clone. A later node's choice replaces or wraps this."""
    if _is_dense_backend(options.get(OVERRIDE)):
        options[OVERRIDE] = TakenOver(options[OVERRIDE])


def is_overridden(options: dict[str, Any]) -> bool:
    return OVERRIDE in options and not isinstance(options[OVERRIDE], TakenOver)


def taken_over(options: dict[str, Any]) -> str:
    """The name of the kernel that runs without us in place of ComfyUI's default, if our node has taken its calls."""
    override = options.get(OVERRIDE)
    return _backend_of(override.earlier).__name__ if isinstance(override, TakenOver) else ""


def stock_may_be_inexact(network: nn.Module, options: dict[str, Any]) -> bool:
    """Would a quantised kernel serve, without us, calls that our node takes?"""
    names = (taken_over(options), getattr(host.optimized_attention, "__name__", ""), *checkpoints_kernels(network)[0])
    is_replaced = not inspect.isbuiltin(nn.functional.scaled_dot_product_attention)
    return is_replaced or any(word in name for name in names for word in ("sage", "kitchen"))


def _backend_of(override: Any) -> Any:
    """The function that ModelPatcher.set_model_optimized_attention was given."""
    if inspect.isfunction(override) and override.__qualname__.startswith("ModelPatcher.set_model_optimized_attention"):
        return inspect.getclosurevars(override).nonlocals.get("optimized_attention")
    return None


def _is_dense_backend(override: Any) -> bool:
    backend = _backend_of(override)
    is_registered = any(backend is each for each in host.REGISTERED_ATTENTION_FUNCTIONS.values())
    return is_registered and is_trusted(backend) and not {"sol", "sparse"} & set(backend.__name__.split("_"))


def choosers(network: nn.Module, options: dict[str, Any]) -> list[str]:
    """The nodes and packs that have attention of their own in this model call."""
    files = (vars(sys.modules[name]) for name in model_files(network))
    functions = [file[name] for file in files for name in NAMES if name in file]
    names = [author(function) for function in functions if not is_trusted(function)]
    if is_overridden(options):
        override = options[OVERRIDE]
        if "nodes_sparse_attention" in (getattr(override, "__module__", None) or ""):
            names.append(SPARSE_NODE)
        else:
            names.append(BACKEND_NODE if _is_dense_backend(override) else author(_backend_of(override) or override))
    return names


def checkpoints_kernels(network: nn.Module) -> tuple[list[str], list[str]]:
    """The dense and the other kernels that a checkpoint names for its layers."""
    choices = (getattr(module, "comfy_attention", None) for module in network.modules())
    methods = {str(choice.method) for choice in choices if choice is not None and getattr(choice, "function", None)}
    return sorted(methods.intersection(DENSE_METHODS)), sorted(methods.difference(DENSE_METHODS))
