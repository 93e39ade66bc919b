"""Runs a function that a block is given outside its graphs, which then depend on nothing that the function reads."""

from collections.abc import Callable
from typing import Any

from ..runtime.torch_private import untraced


class Outside:
    """Dynamo guards it by its type alone. It has the function's attributes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    @untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)
