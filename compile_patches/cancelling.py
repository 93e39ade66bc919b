"""Lets the user cancel in the middle of Inductor's work, which takes seconds before this point and seconds after it."""

import functools
from typing import Any

from ..runtime import torch_private
from ..runtime.current import current
from .config import INDUCTOR, Settings


def _check(_: object, graph: object) -> None:
    if current.block_call is not None:  # In older torch the setting also reaches other threads.
        current.block_call.check_cancelled()


@functools.cache
def _graph_pass() -> Any:
    """It changes nothing. Inductor caches a graph only if each pass has a `uuid`."""
    members = {"__call__": _check, "uuid": lambda _: "sagepatch", "__reduce__": lambda _: (_graph_pass, ())}
    return type("CancelPass", (torch_private.private("CustomGraphPass"),), members)()


def settings() -> Settings:
    """Empty if somebody has set a pass of their own."""
    is_free = torch_private.private("inductor_config").post_grad_custom_post_pass is None
    return {(INDUCTOR, "post_grad_custom_post_pass"): _graph_pass()} if is_free else {}
