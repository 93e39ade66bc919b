"""Finds the repeated blocks of a model from its structure alone."""

import inspect
import re
from collections.abc import Iterator

from torch import nn

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# Size does not tell: Flux.2 begins with 8 blocks of one kind, before 48 of another.
SIDE_STACK = re.compile(r"refiner|adapter|connector|txt_in|text_|distilled_guidance|repo_layers|visual\.blocks")
SMALL_SHARE = 1 / 8
WITHOUT_ATTENTION = ("ResBlock", "TimestepBlock", "FeedForwardBlock")  # Stable Cascade mixes them into its stacks.


def is_linear(module: nn.Module) -> bool:
    """Quantised linear layers do not all derive from nn.Linear."""
    return hasattr(module, "in_features") and hasattr(module, "out_features") and hasattr(module, "weight")


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost members of module lists that hold at least two linear layers, in the order users count them.

    That is the model's own order, except that side stacks, such as a text refiner, and blocks without attention
    come last.
    """
    found = {id(block): (path, block) for path, block in _search(model, "")}
    return [block for _, block in sorted(found.values(), key=lambda entry: _comes_last(*entry))]


def blocks_to_compile(model: nn.Module) -> list[nn.Module]:
    """Without side stacks that are a small part of the model: Z-Image's four refiners would treble its compile time."""
    blocks = find_blocks(model)
    aside = {block for path, block in _search(model, "") if SIDE_STACK.search(path)}
    return [block for block in blocks if block not in aside] if len(aside) <= SMALL_SHARE * len(blocks) else blocks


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
    called = {name for function in functions.values() for name in inspect.unwrap(function).__code__.co_names}
    others = [name for name in functions if "forward" in name and name not in called and not hasattr(nn.Module, name)]
    return ["forward", *others]
