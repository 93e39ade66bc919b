"""Compiles and launches the `mma.sync` kernel."""

import functools
import math
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..call import Call, Result
from . import nvrtc
from .packed import Packed, rotation_matrix
from .tiles import Tiles

SOURCE = Path(__file__).with_name("mma.cu")
ARGUMENTS = struct.Struct("15Q 6q 7i f")  # As in mma.cu.


class TileLists(NamedTuple):
    """Which key tiles each block of queries attends to. Blocks count through the batch, the heads, then the rows."""

    tiles: Tensor  # int32 (blocks, most): numbers among the head's own packed tiles, in any order.
    counts: Tensor  # int32 (blocks,). Nothing is stored for a block with none.
    query_order: Tensor | None = None  # int32 (batch * heads, queries): the row of Q and the output in each slot.
    first_summary: int = 0
    # float32 (blocks, keys of the tiles from `first_summary` on), in base 2. They replace those tiles' own biases.
    summary_biases: Tensor | None = None
    blocks: Tensor | None = None  # int32 (blocks,): the order in which they start.


DENSE = (None, None, None, 0, None, None)


def shared_bytes(dim: int, fp8: bool, tiles: Tiles) -> int:
    """A tile of K, one of V, their scales, and Q."""
    return tiles.keys * dim * (2 if fp8 or tiles.integer_values else 3) + 128 + tiles.rows * dim


def macros(dtype: torch.dtype, dim: int, fp8: bool, tiles: Tiles, listed: bool) -> list[str]:
    form, product = ("INT8", "mma_u8") if tiles.integer_values else ("FP8", "mma_fp8") if fp8 else ("FP16", "mma_fp16")
    bf16 = int(dtype == torch.bfloat16)
    values = {"FORM": form, "MULTIPLY_VALUES": product, "BF16": bf16, "DIM": dim, "LISTED": int(listed)}
    return [f"-D{name}={value}" for name, value in values.items()]


def cubin(generation: int, dtype: torch.dtype, dim: int, fp8: bool, tiles: Tiles, listed: bool) -> bytes:
    # At -O1 ptxas keeps to the source's order. Above it, it hoists loads until registers spill, and gains no time.
    options = [f"-arch=sm_{generation}", "-std=c++17", "--ptxas-options=-O1", *macros(dtype, dim, fp8, tiles, listed)]
    return nvrtc.compile_to_cubin(SOURCE, options)


@functools.cache
def loaded_kernel(
    device: torch.device, dtype: torch.dtype, dim: int, fp8: bool, tiles: Tiles, listed: bool
) -> nvrtc.Kernel:
    major, minor = torch.cuda.get_device_capability(device)
    code = cubin(10 * major + minor, dtype, dim, fp8, tiles, listed)
    return nvrtc.Kernel(code, "attend_mma", device.index, 32 * tiles.warps, shared_bytes(dim, fp8, tiles))


@functools.cache
def _first_columns(dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return rotation_matrix(dim, dtype, torch.device("cpu"))[:, :16].T.contiguous().to(device)


def _aligned(q: Tensor) -> Tensor:
    """The kernel loads four channels at a time."""
    batch, token, head, channel = q.stride()
    if channel == 1 and (batch | token | head) % 4 == 0 and q.data_ptr() % 8 == 0:
        return q
    return q.clone(memory_format=torch.contiguous_format)


def attend_with_mma(
    call: Call, packed: Packed, result: Result, alarm: Tensor, fp8: bool, tiles: Tiles, route: TileLists | None = None
) -> None:
    q, (out, lse), dim = _aligned(call.q), result, packed.k.shape[1]
    lists, counts, query_order, first_summary, summary_biases, blocks = route or DENSE
    tensors = (
        q, packed.k, packed.v, packed.metadata, _first_columns(dim, q.dtype, call.device), packed.centres,
        packed.channel_scales, out, lse, alarm, lists, counts, blocks, query_order, summary_biases,
    )  # fmt: skip
    arguments = ARGUMENTS.pack(
        *[0 if x is None else x.data_ptr() for x in tensors],
        *q.stride()[:3], *out.stride()[:2], 0 if lse is None else lse.stride(0),
        call.heads, call.group, call.queries, call.head_dim, packed.metadata.shape[0] // (call.batch * call.kv_heads),
        0 if lists is None else lists.stride(0), first_summary, call.scale * math.log2(math.e),
    )  # fmt: skip
    kernel = loaded_kernel(call.device, q.dtype, dim, fp8, tiles, route is not None)
    kernel.launch(call.batch * call.heads * math.ceil(call.queries / tiles.rows), arguments)
