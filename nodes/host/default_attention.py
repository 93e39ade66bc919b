"""Replaces ComfyUI's default attention for the length of a model call, as its own launch flags do for good.

So whatever somebody chose instead keeps its calls by ComfyUI's own rules, and we get those that it hands down. Models
import the default by name, and not all pass options to it, so it is that name which is replaced.
"""

import collections
import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

import comfy.ldm.modules.attention as host
import torch
from torch import Tensor

from ...runtime.current import NO_BLOCK, current, with_current
from . import hook
from .authors import is_trusted

Attention = Callable[..., Tensor]
Holder = dict[str, Any] | CellType
Place = tuple[Holder, str]
NAMES = ("optimized_attention", "optimized_attention_masked")
DENSE_METHODS = ("comfy_kitchen_int8",)  # Of the kernels that a checkpoint can name for a layer.
_lock = threading.Lock()
_users: collections.Counter[tuple[int, str]] = collections.Counter()  # ComfyUI has a thread for each GPU.


class DefaultAttention:
    """For one run. With `takes_over` it also serves the calls for which a dense kernel was chosen."""

    def __init__(self, takes_over: bool = False) -> None:
        self._takes_over = takes_over
        namespaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
        self._places: list[Place] = [
            (namespace, name) for namespace in namespaces for name in NAMES if name in namespace
        ]
        with _lock:
            defaults = (getattr(value, "replaces", value) for value in (getattr(host, name) for name in NAMES))
            self._replacements = {default: _replacement(default) for default in defaults if _is_hosts(default)}

    @contextlib.contextmanager
    def replaced(self, options: dict[str, Any]) -> Iterator[None]:
        """`options` are the model call's transformer_options."""
        swapped, patches = [], options.get("patches")
        with _lock:
            places, theirs = list(self._places), set()
            for holder, name in places:
                if not inspect.isfunction(value := _read(holder, name)):
                    continue
                if (default := getattr(value, "replaces", value)) in self._replacements:
                    _write(holder, name, self._replacements[default])
                    _users[id(holder), name] += 1
                    swapped.append((holder, name, default))
                elif value not in theirs and not is_trusted(value):
                    theirs.add(value)
                    places += _places_known_to(value)
        try:
            if patches:
                options["patches"] = {place: list(map(_exact_if_control, each)) for place, each in patches.items()}
            with with_current(replaces_default=True, takes_over=self._takes_over, traced_block=NO_BLOCK):
                yield
        finally:
            options.update({"patches": patches} if patches else {})
            with _lock:
                for holder, name, default in swapped:
                    _users.subtract([place := (id(holder), name)])
                    if not _users[place]:
                        del _users[place]
                        if _read(holder, name) is self._replacements[default]:
                            _write(holder, name, default)


def _places_known_to(function: Any) -> list[Place]:
    """A pack's function that stands in the default's place may have kept the default, to hand calls down to it.

    One that names a kernel of ComfyUI's has chosen it.
    """
    code = function.__code__
    places: list[Place] = [(function.__globals__, name) for name in code.co_names]
    places += zip(function.__closure__ or (), code.co_freevars, strict=True)
    return [(holder, name) for holder, name in places if not name.startswith("attention_")]


def _read(holder: Holder, name: str) -> Any:
    with contextlib.suppress(ValueError):  # An empty cell.
        return holder.cell_contents if isinstance(holder, CellType) else holder.get(name)


def _write(holder: Holder, name: str, function: Attention) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = function
    else:
        holder[name] = function


def _is_hosts(function: Any) -> bool:
    """Another pack may have put a function of its own there."""
    return getattr(getattr(function, "__wrapped__", None), "__globals__", None) is vars(host)


@functools.cache  # Compiled graphs are guarded on it.
def _replacement(default: Attention) -> Attention:
    ours = host.wrap_attn(hook.attention)

    @functools.wraps(default)
    def attention(*args: Any, **kwargs: Any) -> Tensor:
        # Other threads, such as one that runs a VAE, see this function too. Our op has no backward pass.
        if not current.replaces_default or torch.is_grad_enabled():
            return default(*args, **kwargs)
        if current.takes_over and getattr(kwargs.get("preferred_attention"), "method", None) in DENSE_METHODS:
            kwargs["preferred_attention"] = None
        return ours(*args, **kwargs)

    vars(attention)["replaces"] = default
    return attention


class _OutsideTheModel:
    """A ControlNet that runs as a patch. Its attention must not pass for the model's."""

    def __init__(self, patch: Any) -> None:
        self._patch = patch

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        with with_current(replaces_default=False, takes_over=False):
            return self._patch(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_patch"), name)


def _exact_if_control(patch: Any) -> Any:
    """SUPIR registers methods, one of them in a pair with a class of layer."""
    if type(patch) is tuple:
        return tuple(map(_exact_if_control, patch))
    return _OutsideTheModel(patch) if hasattr(getattr(patch, "__self__", patch), "model_patch") else patch
