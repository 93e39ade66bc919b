"""Wraps the `forward` of modules for a while. Unlike a hook, that keeps a module on torch's fast path."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

Forward = Callable[..., Any]


@contextlib.contextmanager
def wrapped_forwards(wrappers: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """A wrapper is called with the module's present `forward`, and then the arguments."""
    earlier = [(vars(module), vars(module).get("forward")) for module in wrappers]
    try:
        for module, wrapper in wrappers.items():
            forward = module.forward
            if type(forward) is types.MethodType:  # Dynamo would guard it by its identity, which is new each time.
                forward = functools.partial(forward.__func__, forward.__self__)
            vars(module)["forward"] = functools.partial(wrapper, forward)
        yield
    finally:
        put_back(earlier)


def put_back(earlier: list[tuple[dict[str, Any], Forward | None]]) -> None:
    """Takes each module's attributes, with the `forward` that they held."""
    for attributes, own in earlier:
        if own is None:
            attributes.pop("forward", None)
        else:
            attributes["forward"] = own
