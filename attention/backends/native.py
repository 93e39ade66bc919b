"""torch's own exact kernels.

The private aten ops are called directly, and only here: `sdpa_kernel` switches flags for the whole
process, which is unsafe with one thread per GPU, and only these ops return the LSE.
"""

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

from ..call import Call, Result, with_causal_triangle
from ..kernels.reference import reference_attention
from ..precision import Precision
from .base import HALF_DTYPES, Backend, Limits, Operands, nvidia_generation

LARGEST_BATCH = 2**15  # A CUDA grid axis holds no more than 65,535.


class Native(Backend):
    name = "native"
    needs_gpu = False
    limits = Limits(
        layouts=("HND",),
        head_dims=range(1, 2**31),
        dtypes=(*HALF_DTYPES, torch.float32, torch.float64),
        masks=True,
        causal="any",
        lse=True,
        gqa=True,
        value_dim_may_differ=True,
        side_streams=True,
    )

    def grade(self, device: torch.device) -> Precision:
        return Precision.exact

    def variants(self, call: Call) -> tuple[str, ...]:
        """The last takes every call."""
        general = "math" if call.wants_lse else "default"
        if not nvidia_generation(call.device) or call.head_dim % 8 or call.scale <= 0 or call.batch > LARGEST_BATCH:
            return (general,)
        if call.mask is not None or (call.causal and call.queries != call.keys):
            return (general,)
        q, k, v = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
        params = cuda.SDPAParams(q, k, v, None, 0.0, call.causal, call.group > 1)
        usable = {"cudnn": cuda.can_use_cudnn_attention(params), "flash": cuda.can_use_flash_attention(params)}
        return (*(name for name in usable if usable[name]), general)

    def run(self, operands: Operands, call: Call, variant: str) -> Result:
        q, k, v, _ = operands
        if variant == "default":
            return _sdpa(q, k, v, call), None
        if variant == "math":
            wide = torch.promote_types(q.dtype, torch.float32)
            out, lse = reference_attention(call.q, call.k, call.v, call.mask, call.scale, call.causal, wide)
            return out.transpose(1, 2), lse
        if variant == "cudnn":
            out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
                q, k, v, None, call.wants_lse, is_causal=call.causal, scale=call.scale
            )
        else:
            out, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(
                q, k, v, is_causal=call.causal, scale=call.scale
            )
        return out, lse.reshape(q.shape[:3]) if call.wants_lse else None


def _sdpa(q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
    mask, causal, scale = call.mask, call.causal, call.scale
    if scale <= 0:  # The fused kernels scale after masking and after taking the maximum.
        q, scale = q * scale, 1.0
    if causal and mask is not None:
        mask, causal = with_causal_triangle(mask, torch.arange(call.queries, device=q.device), call.keys), False
    if mask is not None and mask.dtype not in (torch.bool, q.dtype):
        # Narrowing must not turn the most negative finite value into minus infinity.
        lowest = max(torch.finfo(q.dtype).min, torch.finfo(mask.dtype).min)
        wide = mask.to(torch.promote_types(mask.dtype, q.dtype))
        mask = torch.where(wide.isneginf(), wide, wide.clamp_min(lowest)).to(q.dtype)
    if mask is not None and (mask.shape[3] != call.keys or mask.stride(3) != 1 or mask.data_ptr() % 16):
        mask = mask.expand(*mask.shape[:3], call.keys).clone(memory_format=torch.contiguous_format)
    if call.group > 1:  # Otherwise SDPA may turn to the kernel that holds every score in memory.
        k, v = (x.repeat_interleave(call.group, dim=1) for x in (k, v))
    out = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)
    if mask is not None and mask.dtype == torch.bool and q.is_cuda:
        # cuDNN, which SDPA may pick, gives an average and not zeros for a row that sees no key.
        out = out.masked_fill_(~mask.any(3, keepdim=True), 0)
    return out
