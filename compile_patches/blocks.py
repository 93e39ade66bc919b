"""Finds the repeated blocks of a model from its structure alone."""

import dis
import inspect
import itertools
import re
from collections.abc import Iterator
from types import FunctionType

from torch import nn

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# Size does not tell: Flux.2 begins with 8 blocks of one kind, before 48 of another.
SIDE_STACK = re.compile(r"refiner|adapter|connector|txt_in|text_|distilled_guidance|repo_layers|visual\.blocks")
SMALL_SHARE = 1 / 8
WITHOUT_ATTENTION = ("ResBlock", "TimestepBlock", "FeedForwardBlock")  # Stable Cascade mixes them into its stacks.


def is_linear(module: nn.Module) -> bool:
    """Quantised linear layers do not all derive from nn.Linear. `hasattr` is slow where it fails on a module."""
    may_be = "in_features" in module.__dict__ or hasattr(type(module), "in_features")
    return may_be and hasattr(module, "out_features") and hasattr(module, "weight")


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost members of module lists that hold at least two linear layers, in the order users count them.

    That is the model's own order, except that side stacks, such as a text refiner, and blocks without attention
    come last.
    """
    found = {id(block): (path, block) for path, block in _search(model, "")}
    return [block for _, block in sorted(found.values(), key=lambda entry: _comes_last(*entry))]


def blocks_to_compile(model: nn.Module) -> list[nn.Module]:
    """Without side stacks that are a small part of the model: Z-Image's four refiners would treble its compile time."""
    paths = {block: path for path, block in _search(model, "")}
    main = [block for block, path in paths.items() if not SIDE_STACK.search(path)]
    blocks = main if len(paths) - len(main) <= SMALL_SHARE * len(paths) else paths
    return sorted(blocks, key=lambda block: _comes_last(paths[block], block))


def _comes_last(path: str, block: nn.Module) -> bool:
    return bool(SIDE_STACK.search(path)) or type(block).__name__ in WITHOUT_ATTENTION


def _search(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    children = dict(module.named_children())
    repeats = len(children) > 1 and len({type(child) for child in children.values()}) == 1
    is_stack = isinstance(module, nn.ModuleList) or (isinstance(module, CONTAINERS) and repeats)
    for child_name, child in children.items():
        if is_stack and not isinstance(child, CONTAINERS) and sum(map(is_linear, child.modules())) >= 2:
            yield path, child
        else:
            yield from _search(child, f"{path}.{child_name}")


def family_of(layer: nn.Module) -> object:
    return "linear" if is_linear(layer) else type(layer)


def entries_of(block: type) -> list[str]:
    """The methods by which a model may enter a block: `forward`, and its like that the block itself never calls."""
    functions = {name: x for cls in reversed(block.__mro__) for name, x in vars(cls).items() if inspect.isfunction(x)}
    alike = [name for name in functions if "forward" in name and not hasattr(nn.Module, name)]
    called = {name for function in functions.values() for name in _own_attributes(function)} if alike else ()
    return ["forward", *(name for name in alike if name not in called)]


def _own_attributes(method: FunctionType) -> Iterator[str]:
    """Those that it reads from `self`. Newer Python loads two variables in one instruction."""
    for first, second in itertools.pairwise(dis.get_instructions(inspect.unwrap(method))):
        loaded = first.argval[-1] if type(first.argval) is tuple and first.argval else first.argval
        if loaded == "self" and second.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield second.argval
