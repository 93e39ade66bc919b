"""Swaps a model's blocks for their compiled forms during a model call. Weights and their names are never touched."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from . import config
from .block_call import Arguments, BlockCall, Observer
from .blocks import find_blocks, is_linear
from .forwards import Forward, SwappedForwards
from .graphs import BlockKind, CompileOptions
from .opaque_layers import HiddenLayers
from .paging import Stamps, no_stamps

# For the whole process, so that editing a node or loading the model again keeps the graphs.
_kinds: dict[tuple[object, ...], BlockKind] = {}
# A hidden layer has no backward pass, and a compiled one would go unchecked.
TRAINING = "it is being trained; no action is needed"


class Host(Observer):
    def manages(self, layer: nn.Module) -> bool:
        """Must this layer's weights be fetched, patched or converted at each call?"""
        return False

    def stamps_of(self, layers: list[nn.Module]) -> Stamps:
        """For those of a block's hidden layers whose answer changes when they are paged in."""
        return no_stamps

    def forward_of(self, layer: nn.Module) -> Forward:
        """What a graph calls for a layer that is hidden from it. Only ever with one tensor."""
        return layer.forward

    def objection(self, block: nn.Module, kwargs: dict[str, Any]) -> str | None:
        """Why this call of the block must run uncompiled."""
        return None

    def patches(self, block: nn.Module) -> bool:
        """Does a call of the block run code that is not the model's own?"""
        return False

    def simplify(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Equivalent arguments that differ less from block to block."""
        return args, kwargs


class CompiledModel:
    """One model for one run, since what is loaded and patched changes between runs."""

    def __init__(self, model: nn.Module, options: CompileOptions, host: Host) -> None:
        self._options, self._host = options, host
        self._called: set[BlockKind | nn.Module] = set()
        self._stamps: dict[nn.Module, Stamps] = {}
        self.kinds: list[BlockKind] = []
        blocks = (find_blocks(model) if options.scope == "blocks" else []) or [model]
        layers = [[m for m in block.modules() if getattr(m, "weight", None) is not None] for block in blocks]
        # All layers of a sort or none, so that graphs do not depend on which weights happen to be loaded.
        hidden_sorts = {_sort(layer) for in_block in layers for layer in in_block if host.manages(layer)}
        self.hides_layers = bool(hidden_sorts)
        forwards: list[tuple[nn.Module, Forward]] = []
        for block, in_block in zip(blocks, layers, strict=True):
            hidden = [layer for layer in in_block if _sort(layer) in hidden_sorts and layer is not block]
            kind = _kind_of(block, in_block, options)
            if kind not in self.kinds:
                self.kinds.append(kind)
            self._stamps[block] = host.stamps_of(hidden)
            call = functools.partial(self._call, kind, block, block.forward, HiddenLayers(hidden, host.forward_of))
            forwards.append((block, call))
        self._forwards = SwappedForwards(forwards)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        settings = {**config.SAFE, **config.MODES[self._options.mode]}
        with self._forwards.in_place(), config.applied(settings), self._host.cache.in_use():
            yield

    def _call(
        self, kind: BlockKind, block: nn.Module, forward: Forward, hidden: HiddenLayers, /, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Another compile node is tracing the whole model.
            return forward(*args, **kwargs)
        if objection := TRAINING if torch.is_grad_enabled() else self._host.objection(block, kwargs):
            self._host.count_uncompiled(kind.name, objection)
            return forward(*args, **kwargs)
        patched = self._host.patches(block)
        caller = block if patched else kind  # A patch may treat each block differently.
        first_of_run = caller not in self._called
        self._called.add(caller)
        call = BlockCall(
            forward, args, kwargs, patched, self._stamps[block], functools.partial(self._host.simplify, block)
        )
        with hidden.from_the_compiler():
            return kind.call(call, first_of_run, self._host)


def _sort(layer: nn.Module) -> object:
    return "linear" if is_linear(layer) else type(layer)


def _kind_of(block: nn.Module, layers: list[nn.Module], options: CompileOptions) -> BlockKind:
    widths = tuple((layer.in_features, layer.out_features) for layer in layers if is_linear(layer))
    key = (type(block), widths, options)
    if key not in _kinds:
        name = type(block).__name__
        _kinds[key] = BlockKind(name, f"{name}_{hashlib.sha256(repr(key).encode()).hexdigest()[:8]}", options)
    return _kinds[key]


def forget() -> None:
    """Drops every graph and fallback, as a restart would."""
    _kinds.clear()
    torch.compiler.reset()
