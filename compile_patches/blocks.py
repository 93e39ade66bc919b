"""Finds the repeated blocks of a model from its structure alone."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def is_linear(module: nn.Module) -> bool:
    """Quantised linear layers do not all derive from nn.Linear."""
    return hasattr(module, "in_features") and hasattr(module, "out_features") and hasattr(module, "weight")


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost members of module lists that hold at least two linear layers, in the order users count them.

    That is the model's own order, except that small side stacks, such as a text refiner, come last.
    """
    found = list({id(block): (stack, block) for stack, block in _search(model, "")}.values())
    sizes = Counter(stack for stack, _ in found)
    largest = max(sizes.values(), default=0)
    return [block for _, block in sorted(found, key=lambda entry: 4 * sizes[entry[0]] < largest)]


def _search(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    children = dict(module.named_children())
    repeats = len(children) > 1 and len({type(child) for child in children.values()}) == 1
    is_stack = isinstance(module, nn.ModuleList) or (isinstance(module, CONTAINERS) and repeats)
    for child_name, child in children.items():
        if is_stack and not isinstance(child, CONTAINERS) and sum(map(is_linear, child.modules())) >= 2:
            yield name, child
        else:
            yield from _search(child, child_name)
