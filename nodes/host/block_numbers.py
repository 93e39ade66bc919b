"""Reads `exact_blocks`, and tells the attention op which block is running."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ...runtime.current import NO_BLOCK, current
from ...runtime.errors import BadInputError
from ...runtime.forwards import Forward

LONGEST_TEXT = 2000
DASHES = "[\u2010-\u2015\u2212\u301c~]"
SEPARATORS = r"[,;\u3001()\[\]{}]"


def parse_blocks(text: str, block_count: int) -> frozenset[int]:
    if len(text) > LONGEST_TEXT:
        raise BadInputError(f'exact_blocks is over {LONGEST_TEXT:,} characters long. Use ranges, such as "0-9".')
    # NFKC makes full-width digits and signs plain. Characters of no width, such as a BOM, are dropped.
    plain = "".join(c for c in unicodedata.normalize("NFKC", text) if unicodedata.category(c) != "Cf")
    plain = " ".join(re.sub(DASHES, "-", plain).split())
    if negative := re.search(r"(?<![0-9])-[0-9]{1,9}", plain):
        raise BadInputError(
            f'exact_blocks has "{negative[0]}", but blocks are counted from 0 to {max(block_count - 1, 0)} here. '
            'Write the last block by its number, or a range with no space in it, such as "0-1".'
        )
    numbers: set[int] = set()
    for item in re.sub(SEPARATORS, " ", re.sub(" ?- ?", "-", plain)).split():
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", item)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise BadInputError(
                f'exact_blocks has "{item}" in "{text}", which is no block number or rising range. '
                'Write it like "0, 1, 38-39".'
            )
        first, last = int(match[1]), int(match[2] or match[1])
        if last >= block_count:
            cure = f"Use 0 to {block_count - 1}." if block_count else "Leave it empty."
            raise BadInputError(f'exact_blocks has "{item}", but this model has {block_count} blocks. {cure}')
        numbers.update(range(first, last + 1))
    return frozenset(numbers)


def numbering(blocks: Sequence[nn.Module]) -> dict[nn.Module, Forward]:
    """A wrapper for each block. It runs outside a compiled block, so the number costs no guard."""
    return {block: functools.partial(_numbered, number) for number, block in enumerate(blocks)}


def _numbered(number: int, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        current.traced_block = number
    elif (run := current.attention) is not None:
        current.traced_block, run.block, run.position = NO_BLOCK, number, 0
    return forward(*args, **kwargs)
