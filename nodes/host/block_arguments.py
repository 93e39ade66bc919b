"""Gives a block arguments that mean the same, and differ less from block to block and from step to step."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...compile_patches.outside import Outside
from .chosen_attention import OVERRIDE

TIMESTEP_ROWS = 4  # As many as a workflow without a noise mask has at most: picture, sound and a reference of each.


def with_closures_outside(value: Any) -> Any:
    """A closure may hold its block's index or a store, as those of Qwen-Image 2.1 do."""
    is_closure = type(value) is types.FunctionType and value.__closure__ is not None
    return Outside(value) if is_closure or type(value) is functools.partial else value


def put_override_outside(options: dict[str, Any]) -> Callable[[], None]:
    """Another node's attention override, which still finds itself in the options. Returns what puts it back."""
    override = options[OVERRIDE]

    def put_back() -> None:
        if options.get(OVERRIDE) is outside:
            options[OVERRIDE] = override

    def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        put_back()
        try:
            return function(*args, **kwargs)
        finally:
            if options.get(OVERRIDE) is override:
                options[OVERRIDE] = outside

    outside = options[OVERRIDE] = Outside(functools.partial(call, override))
    if hasattr(override, "container_function"):
        vars(outside)["container_function"] = Outside(functools.partial(call, override.container_function))
    return put_back


def with_one_segment(x: Tensor, timesteps: Tensor, segments: list[tuple[int, int, Any]]) -> tuple[Tensor, list[Any]]:
    """MiniMax H3 has rows of modulation for each distinct timestep, and names a row for each segment of its tokens.

    Both change after the first step. Padded timesteps, and one segment that names a row for each token, do not.
    """
    edges = [0, *(stop for _, stop, _ in segments)]
    if [start for start, _, _ in segments] != edges[:-1] or edges[-1] != x.shape[0]:
        return timesteps, segments
    rows = torch.empty(x.shape[0], dtype=torch.long, device=x.device)
    for start, stop, row in segments:
        (rows[start:stop].fill_ if isinstance(row, int) else rows[start:stop].copy_)(row)
    padding = -timesteps.shape[0] % TIMESTEP_ROWS
    return torch.nn.functional.pad(timesteps, (0, 0, 0, padding)), [(None, None, rows)]
