"""Runs a function that a block is given outside its graphs, which then depend on nothing that the function reads."""

from collections.abc import Callable
from typing import Any

from ..runtime.torch_private import untraced


class Outside:
    """Dynamo guards it by its type alone."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)
