"""Wraps the `forward` of modules for a while. Unlike a hook, that keeps a module on torch's fast path."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import nn

Forward = Callable[..., Any]
Swap = tuple[dict[str, Any], Forward | None, Forward]  # A module's attributes, the `forward` that they held, and ours.


@contextlib.contextmanager
def wrapped_forwards(wrappers: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """A wrapper is called with the module's present `forward`, and then the arguments."""
    swaps: list[Swap] = []
    slots = [[wrapper] for wrapper in wrappers.values()]
    try:
        for module, slot in zip(wrappers, slots, strict=True):
            swaps.append((vars(module), vars(module).get("forward"), ours := _wrapped(slot, module.forward)))
            vars(module)["forward"] = ours
        yield
    finally:
        put_back(swaps)
        for slot in slots:  # Another pack may have wrapped ours meanwhile, and go on calling it.
            slot[0] = _pass_through


def _wrapped(slot: list[Forward], forward: Forward) -> Forward:
    """Dynamo guards a bound method, and any `forward` but a function, by its identity, which is new at each call."""
    if type(forward) is types.MethodType:
        forward = functools.partial(forward.__func__, forward.__self__)
    return lambda *args, **kwargs: slot[0](forward, *args, **kwargs)


def _pass_through(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def put_back(swaps: Iterable[Swap]) -> None:
    """A `forward` that another pack has put in place of ours stays."""
    for attributes, earlier, ours in swaps:
        if attributes.get("forward") is not ours:
            continue
        if earlier is None:
            del attributes["forward"]
        else:
            attributes["forward"] = earlier
