"""Launches the Hopper kernel. Importing this needs the Gluon of Triton 3.6 or newer."""

import functools
import math

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..call import Call
from . import hopper
from .mma_launch import TileLists
from .packed import Packed
from .starter import start
from .tiles import Tiles

ELEMENTS = {torch.int8: gl.int8, torch.float8_e4m3fn: gl.float8e4nv, torch.float16: gl.float16}
NO_LISTS = (None,) * 7


@functools.cache
def _descriptor_fields(height: int, width: int, dtype: torch.dtype) -> dict[str, object]:
    layout = gl.NVMMASharedLayout.get_default_for([height, width], ELEMENTS[dtype])
    one_tile = torch.empty(height, width, dtype=dtype, device="cpu")
    return vars(TensorDescriptor.from_tensor(one_tile, [height, width], layout))


@functools.cache
def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _tiled(x: Tensor, height: int) -> TensorDescriptor:
    """For a new, dense tensor. The constructor's checks would add a tenth to the time of a launch."""
    descriptor = object.__new__(TensorDescriptor)
    vars(descriptor).update(_descriptor_fields(height, x.shape[1], x.dtype), base=x, shape=x.shape)
    return descriptor


def attend_on_hopper(
    call: Call, packed: Packed, out: Tensor, alarm: Tensor, fp8: bool, tiles: Tiles,
    lists: TileLists | None = None, persistent: bool = True,
) -> None:  # fmt: skip
    """Unless it is `persistent`, each job is a program, so that the GPU evens out jobs of unequal length."""
    q = call.q if call.q.stride(3) == 1 else call.q.contiguous()
    jobs = call.batch * call.heads * math.ceil(call.queries / tiles.rows)
    k_source, v_source = _tiled(packed.k, tiles.keys), _tiled(packed.v, packed.k.shape[1] if fp8 else tiles.keys)
    key_tiles = packed.metadata.shape[0] // (call.batch * call.kv_heads)
    listed = NO_LISTS if lists is None else (*lists, lists.tiles.stride(0))
    start(
        hopper.attend_specialised, min(jobs, sm_count(call.device)) if persistent else jobs,
        q, *q.stride()[:3], k_source, v_source, packed.metadata, packed.rotation, out, *out.stride()[:2], alarm,
        call.scale * math.log2(math.e), jobs, call.heads, call.group, call.queries, key_tiles, *listed,
        call.head_dim, tiles.stages, num_warps=tiles.warps, maxnreg=tiles.most_registers,
    )  # fmt: skip
