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
            vars(module)["forward"] = _wrapped(wrapper, module.forward)
        yield
    finally:
        put_back(earlier)


def _wrapped(wrapper: Forward, forward: Forward) -> Forward:
    """Dynamo guards a bound method, and any `forward` but a function, by its identity, which is new at each call."""
    if type(forward) is types.MethodType:
        forward = functools.partial(forward.__func__, forward.__self__)
    return lambda *args, **kwargs: wrapper(forward, *args, **kwargs)


def put_back(earlier: list[tuple[dict[str, Any], Forward | None]]) -> None:
    """Takes each module's attributes, with the `forward` that they held."""
    for attributes, own in earlier:
        if own is None:
            attributes.pop("forward", None)
        else:
            attributes["forward"] = own
