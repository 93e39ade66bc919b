"""The arithmetic of packing and of the `mma.sync` kernel in plain PyTorch: the same roundings, in float64 otherwise."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..call import Call
from .packed import largest_value, rotation_matrix
from .packing import CENTRE_ROWS, FEW_KEYS, SCALE_FLOOR, SMALLEST_RELATIVE, UNEVEN
from .tiles import Tiles, padded_head_dim

DITHER_FROM = 6  # As in mma.cu.


def quantised_reference(call: Call, fp8: bool, tiles: Tiles) -> Tensor:
    """The NHD output of a call with no mask. It holds all scores at once, so it is for small calls."""
    dim, padding = padded_head_dim(call.head_dim), -call.keys % tiles.keys
    q, k, v = (pad(x.transpose(1, 2).double(), (0, dim - call.head_dim)) for x in (call.q, call.k, call.v))
    k, v = (x.repeat_interleave(call.group, 1) for x in (k, v))
    sampled = torch.arange(CENTRE_ROWS.value) * call.keys // CENTRE_ROWS.value
    rotation = rotation_matrix(dim, torch.float64, call.device)

    q = q @ rotation * call.scale * math.log2(math.e)
    q_scale = _scale(q, -1, 127)
    k = pad((k - k[:, :, sampled].mean(2, keepdim=True)) @ rotation / dim, (0, 0, 0, padding))
    k = k.unflatten(2, (-1, tiles.keys))
    k_scale = _scale(k, (-2, -1), 127)
    scores = ((q / q_scale).round() * q_scale)[:, :, None] @ ((k / k_scale).round() * k_scale).mT
    scores[:, :, -1, :, tiles.keys - padding :] = -torch.inf  # (batch, heads, tiles, queries, keys of the tile)

    channel_scales = torch.ones_like(v[:, :, :1])
    if tiles.integer_values:
        sizes = v[:, :, sampled].abs().mean(2, keepdim=True)
        channel_scales = (sizes / (sizes.sum(-1, keepdim=True) / call.head_dim + SCALE_FLOOR.value)).clamp(1)
    v = pad(v / channel_scales, (0, 0, 0, padding)).unflatten(2, (-1, tiles.keys))

    highest = scores.amax((2, 4), keepdim=True)
    if tiles.integer_values:
        relative = _scale(v, -1, 1) / _scale(v, (-2, -1), 1)
        relative[:, :, -1, tiles.keys - padding :] = 1
        is_levelled = relative.amin(-2, keepdim=True) < UNEVEN.value
        relative = torch.where(is_levelled, relative.clamp(SMALLEST_RELATIVE.value), 1)
        is_levelled[:, :, -1] |= padding > 0
        unrounded, v, scores = (scores - highest).exp2() * 255, v / relative, scores + relative.log2().mT
    top = scores.amax(-1, keepdim=True)
    if tiles.integer_values:
        key = torch.arange(tiles.keys)
        dither = ((key // 8 * 2 + key % 2) * 7 % 16 - 7.5) / 16  # By its place among the 16 keys of a lane.
        p = (
            (scores - top).exp2() * 255 + dither * torch.where(is_levelled, 1, (top - DITHER_FROM).clamp(0, 1))
        ).round()
    elif fp8:
        p = (8 * (scores - top) + 126).round().clamp(0).to(torch.uint8).view(torch.float8_e4m3fn).double()
        for tile in [0] * (call.keys <= FEW_KEYS.value) + [-1] * (padding > 0):
            p[:, :, tile] = ((scores - top)[:, :, tile].exp2() * 448).to(torch.float8_e4m3fn)
    else:
        p = ((scores - top).exp2() * 256).half().double()
    p = p * (top - highest).exp2()
    row_sums = (torch.where(is_levelled, unrounded, p) if tiles.integer_values else p).sum((2, 4))

    v_scale = _scale(v, (-2, -1), largest_value(fp8, tiles))
    v = v / v_scale
    v = v.round() if tiles.integer_values else v.to(torch.float8_e4m3fn if fp8 else torch.float16).double()
    out = (p @ (v * v_scale)).sum(2) / row_sums[..., None] * channel_scales
    return out.transpose(1, 2)[..., : call.head_dim].to(call.q.dtype)


def _scale(x: Tensor, axes: int | tuple[int, ...], largest: float) -> Tensor:
    return x.abs().amax(axes, keepdim=True) / largest + SCALE_FLOOR.value
