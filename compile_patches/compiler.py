"""Swaps a model's blocks for their compiled forms during a model call. Weights and their names are never touched."""

import contextlib
import functools
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..runtime import torch_private
from ..runtime.current import current, one_off
from ..runtime.errors import is_gpu_fault, is_out_of_memory
from ..runtime.forwards import Forward, wrapped_forwards
from ..runtime.tensors import tensors_in
from . import cancelling, config, failures, graphs
from .blocks import blocks_to_compile, entries_of, family_of, is_linear
from .cache import CompileCache
from .checked_graph import CheckedGraph, Graph, zero_new_buffers
from .graphs import BlockKind, CompileOptions
from .reasons import NEW_FORMAT, NEW_SIZES, Circumstances, reason_for
from .stand_ins import Slot, StandIns, Weights

# A block's, with what to call afterwards, if the host has changed any of them in place.
Arguments = tuple[tuple[Any, ...], dict[str, Any], Callable[[], None] | None]
MOST_COMPILES = 32  # Of one kind of block, for one model: each size takes one under static shapes.
MOST_COMPILES_IN_A_RUN = 5  # Without those, and those for another format of weights.
MOST_VERSIONS = 4  # Of its methods, where a pack makes new ones from the same source.


@dataclass
class CompileReport:
    graphs: int = 0  # New in this run.
    seconds: float = 0.0
    compiled_calls: int = 0
    eager_calls: int = 0
    reasons: list[str] = field(default_factory=list)  # One for each time that a kind was compiled.
    fallbacks: dict[str, str] = field(default_factory=dict)  # Kind to cause and cure.
    check_failed: bool = False

    def add(self, other: "CompileReport") -> None:
        """That of another model or card in the same run."""
        for name in ("graphs", "seconds", "compiled_calls", "eager_calls", "reasons"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.fallbacks |= other.fallbacks


class Host:
    """What a program that runs the model can hook into."""

    def __init__(self, cache: CompileCache) -> None:
        self.cache, self.report = cache, CompileReport()
        self.patches: tuple[str, ...] = ()  # Names other people's code inside the model.
        self.sizes: tuple[torch.Size, ...] = ()  # Of the running model call's inputs, the latent first.

    def manages(self, layer: nn.Module) -> bool:
        """Must this layer's weights be fetched, patched or converted at each call?"""
        return False

    def weights_for(self, block: nn.Module, slots: list[Slot]) -> Weights:
        """What makes the weights of one block's managed layers inputs of its graph."""
        return Weights()

    def prepared(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | str:
        """Equivalent arguments that differ less from block to block, or why this call must run uncompiled."""
        return args, kwargs, None

    def compiling(self, what: str) -> None:
        """May raise a BaseException to cancel."""

    def check_cancelled(self) -> None:
        """The same, every few seconds of compiling."""


@dataclass
class History:
    """Of one kind of block, in one model with one set of patches. It lasts as long as the model."""

    compiles: int = 0
    failure: str | None = None
    versions: dict[object, BlockKind] = field(default_factory=dict)  # By key.

    def add_version(self, kind: BlockKind) -> None:
        self.versions[kind.key] = kind
        if len(self.versions) > MOST_VERSIONS:
            self.failure = failures.EVER_NEW_CODE
            for version in self.versions.values():
                graphs.discard(version)
            self.versions = {kind.key: kind}


_histories: weakref.WeakKeyDictionary[nn.Module, defaultdict[object, History]] = weakref.WeakKeyDictionary()


class KindInRun:
    """Calls the blocks of one kind, and moves them down to their own code when compiling fails them."""

    def __init__(self, kind: BlockKind, title: str, history: History, host: Host) -> None:
        self._kind, self._title, self._history, self._host = kind, title, history, host
        self._fallback = self._history.failure  # Why it runs uncompiled, for the rest of the run.
        self._running: tuple[Arguments, StandIns] | None = None
        self._is_first_call, self._is_compiling, self._compiles = True, False, 0

    def call(self, block: nn.Module, stand_ins: StandIns, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        # Another compile node is tracing the whole model, or one method of the block has called another.
        if torch.compiler.is_dynamo_compiling() or stand_ins.are_in_place:
            return forward(*args, **kwargs)
        arguments = self._fallback or self._host.prepared(block, args, kwargs)
        if isinstance(arguments, str):
            self._count_uncompiled(arguments)
            return forward(*args, **kwargs)
        begun: list[bool] = []
        outer = current.block_call
        current.block_call, self._running = self, (arguments, stand_ins)
        try:
            with stand_ins:
                started = time.perf_counter()
                try:
                    output = self._kind.compiled(begun, forward, *arguments[0], **arguments[1])
                except torch_private.private("DynamoError") as error:
                    self._give_up(failures.cause_and_cure(error, self._host.cache), lasting=True)
                    if begun:  # The block may have added to its inputs, so only the supervisor can begin again.
                        raise
                else:
                    if self._is_compiling or self._is_first_call:
                        self._kind.served.add(self._circumstances())
                finally:
                    if self._is_compiling:
                        self._count_compile(started)
                if not begun and self._fallback:  # With the weights that are fetched: a LoRA must not be added twice.
                    output = forward(*args, **kwargs)
        finally:
            current.block_call, self._running, self._is_first_call = outer, None, False
            if arguments[2]:
                arguments[2]()
        if self._fallback is None:
            self._host.report.compiled_calls += 1
        else:
            self._count_uncompiled(self._fallback)
        return output

    def weights(self) -> list[torch.Tensor]:
        """Those that are inputs of the running call's graphs."""
        return list(tensors_in([slot.inputs for slot in self._running[1].slots])) if self._running else []

    def begin_compiling(self) -> None:
        if not self._is_compiling:
            reason = reason_for(self._circumstances(), self._kind.served, len(self._history.versions) > 1)
            self._host.compiling(f"{self._title} ({reason})")
            self._host.report.reasons.append(reason)
            self._is_compiling = True

    def check_cancelled(self) -> None:
        self._host.check_cancelled()

    def compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Graph:
        """Dynamo's backend. If Inductor fails, the traced operations finish the call where it stands."""
        host = self._host
        self.begin_compiling()  # After a graph break, a part of the block can be traced again alone.
        host.check_cancelled()
        if host.patches:
            zero_new_buffers(graph)
        while True:
            try:
                with one_off(), config.applied(cancelling.settings()):
                    compiled = torch_private.private("lookup_backend")("inductor")(graph, inputs)
                host.report.graphs += 1
                return CheckedGraph(compiled, graph.forward).run
            except Exception as error:
                if failures.is_request_to_dynamo(error) or is_gpu_fault(error):
                    raise
                if not host.cache.rebuild_after(error):
                    graphs.discard(self._kind)
                    self._give_up(failures.cause_and_cure(error, host.cache), lasting=not is_out_of_memory(error))
                    return graph.forward

    def failed_check(self, difference: str) -> None:
        self._host.report.check_failed = True
        self._give_up(f"its compiled result {difference}; a newer torch may cure that")

    def could_not_check(self, error: Exception) -> None:
        if self._host.cache.rebuild_after(error):
            graphs.discard(self._kind)
            self._give_up("its compiled code was damaged, and is compiled anew in the next run; no action is needed")
        else:
            self._give_up(failures.cause_and_cure(error, self._host.cache, "its compiled form failed"))

    def _give_up(self, cause: str, lasting: bool = False) -> None:
        self._fallback = self._host.report.fallbacks[self._kind.name] = cause
        if lasting:
            self._history.failure = cause

    def _count_uncompiled(self, cause: str) -> None:
        self._host.report.eager_calls += 1
        self._host.report.fallbacks.setdefault(self._kind.name, cause)

    def _count_compile(self, started: float) -> None:
        self._is_compiling = False
        self._host.report.seconds += time.perf_counter() - started
        self._history.compiles += 1
        reason = self._host.report.reasons[-1]
        self._compiles += not (reason == NEW_FORMAT or (self._kind.is_static and reason in NEW_SIZES))
        if self._compiles >= MOST_COMPILES_IN_A_RUN:
            self._give_up(failures.EVER_NEW_GRAPHS, lasting=True)
        elif self._history.compiles > MOST_COMPILES:
            self._give_up(failures.AT_THE_LIMIT, lasting=True)

    def _circumstances(self) -> Circumstances:
        assert self._running is not None
        (args, kwargs, _), stand_ins = self._running
        shapes = tuple(x.shape for x in tensors_in([args, list(kwargs.values())]))
        formats = tuple((slot.formula, *(x.dtype for x in tensors_in(slot.inputs))) for slot in stand_ins.slots)
        return Circumstances(self._host.sizes, shapes, formats, self._host.patches)


class CompiledModel:
    """One model for one run, since what is loaded and patched changes between runs."""

    def __init__(self, model: nn.Module, options: CompileOptions, host: Host) -> None:
        self._model, self._options, self._host = model, options, host
        blocks = (blocks_to_compile(model) if options.scope == "blocks" else []) or [model]
        blocks = [block for block in blocks if not any(map(torch_private.is_compiled, (model, block)))]
        layers = {block: [m for m in block.modules() if getattr(m, "weight", None) is not None] for block in blocks}
        # All layers of a family or none, so that graphs do not depend on which weights happen to be loaded.
        managed = {family_of(layer) for in_block in layers.values() for layer in in_block if host.manages(layer)}
        self.has_stand_ins = bool(managed)
        self._blocks: dict[tuple[type, object], list[tuple[nn.Module, list[nn.Module]]]] = {}
        for block, in_block in layers.items():
            hidden = [layer for layer in in_block if family_of(layer) in managed and layer is not block]
            widths = tuple((layer.in_features, layer.out_features) for layer in in_block if is_linear(layer))
            self._blocks.setdefault((type(block), widths), []).append((block, hidden))
        self._classes = {kind: graphs.classes_in(block for block, _ in each) for kind, each in self._blocks.items()}
        self._all_classes = set().union(*self._classes.values())
        self._code: list[Any] = []
        self._calls: defaultdict[str, dict[nn.Module, Forward]] = defaultdict(dict)  # By the method's name.

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        # At each model call, since a pack may patch a class for some steps only.
        if (code := graphs.unguarded_code(self._all_classes)) != self._code:
            self._code = code
            self._bind()
        settings = {**config.SAFE, **config.MODES[self._options.mode]}
        with wrapped_methods(self._calls), config.applied(settings), self._host.cache.in_use():
            yield

    def _bind(self) -> None:
        histories = _histories.setdefault(self._model, defaultdict(History))
        for number, ((cls, widths), blocks) in enumerate(self._blocks.items(), 1):
            code = graphs.unguarded_code(self._classes[cls, widths])
            sources = tuple(getattr(function, "__code__", type(function)) for function in code)
            weights_for = self._host.weights_for
            stand_ins = {block: StandIns(layers, functools.partial(weights_for, block)) for block, layers in blocks}
            for entry in entries_of(cls) if self._model not in stand_ins else ["forward"]:
                history = histories[cls, entry, widths, self._options, self._host.patches, sources]
                if history.failure:
                    kind = next(iter(history.versions.values()))
                else:
                    history.add_version(kind := graphs.kind_of(cls, (entry, widths), code, self._options))
                caller = KindInRun(kind, f"{number} of {len(self._blocks)}, {cls.__name__}", history, self._host)
                for block, own in stand_ins.items():
                    self._calls[entry][block] = functools.partial(caller.call, block, own)


@contextlib.contextmanager
def wrapped_methods(wrappers: Mapping[str, Mapping[nn.Module, Forward]]) -> Iterator[None]:
    """As `wrapped_forwards`, for methods of any name. One that a pack has replaced is left to it."""
    others = [
        (vars(block), name, functools.partial(wrapper, functools.partial(getattr(type(block), name), block)))
        for name in wrappers.keys() - {"forward"}
        for block, wrapper in wrappers[name].items()
        if name not in vars(block)
    ]
    try:
        for attributes, name, ours in others:
            attributes[name] = ours
        with wrapped_forwards(wrappers.get("forward", {})):
            yield
    finally:
        for attributes, name, ours in others:
            if attributes.get(name) is ours:
                del attributes[name]


def forget() -> None:
    """Drops every graph and failure, as a restart would."""
    _histories.clear()
    graphs.forget()
