"""Gives a model call room on Python's stack of frames.

From 3.11 on, Python keeps frames in chunks of 16 KiB, and gives a chunk back to the system as soon as it is empty. A
hot call that lies across the end of one maps and unmaps memory each time, so speed depends on the caller's depth.
That has cost SDXL a quarter of its speed, and only in the run, where the verdict's calls stand elsewhere.
"""

from collections.abc import Callable
from typing import Any

WORDS = 2**14  # A frame of this size gets a chunk of twice the size, whose other half holds those that follow.


def with_room(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


with_room.__code__ = with_room.__code__.replace(co_stacksize=WORDS)
