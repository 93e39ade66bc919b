"""Gives a block arguments that mean the same, and differ less from block to block and from step to step."""

import functools
import operator
import types
from typing import Any

import torch
from torch import Tensor

from ...compile_patches.outside import Outside

TIMESTEP_ROWS = 4  # As many as a workflow without a noise mask has at most: picture, sound and a reference of each.


def with_closures_outside(value: Any) -> Any:
    """A closure may hold its block's index or a store, as those of Qwen-Image 2.1 do."""
    is_closure = type(value) is types.FunctionType and value.__closure__ is not None
    return Outside(value) if is_closure or type(value) is functools.partial else value


class OverrideOutside(Outside):
    """In the place of another node's attention override. That finds itself in the options, as without us."""

    def __init__(self, override: Any, options: dict[str, Any], key: str) -> None:
        def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            stood_in, options[key] = options[key], override
            try:
                return function(*args, **kwargs)
            finally:
                if options.get(key) is override:
                    options[key] = stood_in

        super().__init__(functools.partial(call, override))
        if hasattr(override, "container_function"):
            self.container_function = Outside(functools.partial(call, override.container_function))


class SegmentRows:
    """MiniMax H3 has a row of modulation for each distinct timestep, and names one for each segment of its tokens.

    Both change after the first step. Padded rows, and one segment that names a row for each token, do not.
    """

    def __init__(self) -> None:
        self._given: list[Any] = []  # All blocks of a model call get the same objects.
        self._steady: tuple[Any, Any] = (None, None)

    def steady(self, x: Tensor, timesteps: Tensor, segments: list[tuple[int, int, Any]]) -> tuple[Any, Any]:
        given = [timesteps, *segments]
        if len(given) != len(self._given) or any(map(operator.is_not, given, self._given)):
            self._given, self._steady = given, _one_segment(x, timesteps, segments)
        return self._steady


def _one_segment(x: Tensor, timesteps: Tensor, segments: list[tuple[int, int, Any]]) -> tuple[Any, Any]:
    edges = [0, *(stop for _, stop, _ in segments)]
    if [start for start, _, _ in segments] != edges[:-1] or edges[-1] != x.shape[0]:
        return timesteps, segments
    rows = torch.empty(x.shape[0], dtype=torch.long, device=x.device)
    for start, stop, row in segments:
        rows[start:stop].fill_(row) if isinstance(row, int) else rows[start:stop].copy_(row)
    padding = -timesteps.shape[0] % TIMESTEP_ROWS
    return torch.nn.functional.pad(timesteps, (0, 0, 0, padding)), [(None, None, rows)]
