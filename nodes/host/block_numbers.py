"""Reads `exact_blocks`, and tells the attention op which block is running."""

import contextlib
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from ...attention.run import NO_BLOCK, current_model_call
from ...runtime.errors import BadInputError
from .hook import running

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


@contextlib.contextmanager
def numbered(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """The hooks run outside a compiled block, so the number costs no guard."""
    with contextlib.ExitStack() as stack:
        for number, block in enumerate(blocks):
            stack.enter_context(block.register_forward_pre_hook(_entering(number)))
        yield


def _entering(number: int) -> Callable[..., None]:
    def hook(*_: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            running.traced_block = number
            return
        running.traced_block = NO_BLOCK
        if (call := current_model_call()) is not None:
            call.enter_block(number)

    return hook
