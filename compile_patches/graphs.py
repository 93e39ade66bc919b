"""A kind of block and its graphs, which every model in the process shares."""

import hashlib
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..runtime import torch_private
from ..runtime.current import current
from ..runtime.forwards import Forward
from .reasons import Circumstances


class CompileOptions(NamedTuple):
    scope: str = "blocks"
    shapes: str = "auto"
    mode: str = "default"
    fullgraph: bool = False


def _announce() -> None:
    current.block_call.begin_compiling()


def _entry(begun: list[bool], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        _announce()
    begun.append(True)  # Dynamo does this only once it has compiled the frame, so it tells whether anything has run.
    return forward(*args, **kwargs)


class BlockKind:
    """Blocks of one class and one set of weight shapes, while their classes have the same methods.

    Dynamo keeps graphs and its memory of changing sizes on a code object, and finds them by their backend. Each kind
    has its own of both, so it shares none with another kind or another compile node.
    """

    def __init__(self, name: str, key: tuple[object, ...], options: CompileOptions, code: list[Any]) -> None:
        self.name, self.key, self.is_static = name, key, options.shapes == "static"
        torch.compiler.assume_constant_result(_announce)  # So it runs as tracing begins, and only then.
        self._code = code  # Kept alive, since the key holds their ids.
        unique_name = f"{name}_{hashlib.sha256(repr(key[:3]).encode()).hexdigest()[:8]}"
        self.served: set[Circumstances] = set()
        self.compiled = torch.compile(
            types.FunctionType(_entry.__code__.replace(co_name=unique_name), globals()),
            backend=lambda graph, inputs: current.block_call.compile_graph(graph, inputs),
            dynamic={"auto": None, "static": False, "dynamic": True}[options.shapes],
            fullgraph=options.fullgraph,
        )


# For the whole process, so that editing a node or loading the model again keeps the graphs.
_kinds: dict[tuple[object, ...], BlockKind] = {}


def classes_in(blocks: Iterable[nn.Module]) -> tuple[type, ...]:
    classes = dict.fromkeys(type(module) for block in blocks for module in block.modules())
    return tuple(dict.fromkeys(base for cls in classes for base in cls.__mro__[:-1]))


def unguarded_code(classes: Iterable[type]) -> list[Any]:
    """Their methods, and the global hooks. Dynamo would go on serving a graph after any of these had changed."""
    members = (item for kind in classes for item in vars(kind).items())
    # Dynamo itself replaces some special methods of nn.Module.
    methods = [value for name, value in members if callable(value) and (name[:2] != "__" or name == "__call__")]
    return methods + torch_private.global_hooks()


def kind_of(block: type, form: object, code: list[Any], options: CompileOptions) -> BlockKind:
    key = (block, form, options, *map(id, code))
    if key not in _kinds:
        _kinds[key] = BlockKind(block.__name__, key, options, code)
    return _kinds[key]


def discard(kind: BlockKind) -> None:
    """For a kind that holds a graph which could not be built. The next model to need it compiles afresh."""
    _kinds.pop(kind.key, None)


def forget() -> None:
    """Drops every graph, as a restart would."""
    _kinds.clear()
    torch.compiler.reset()
