"""torch's own exact kernels.

The private aten ops are called directly, and only here: `sdpa_kernel` switches flags for the whole
process, which is unsafe with one thread per GPU, and only these ops return the LSE.
"""

import torch
from torch import Tensor
from torch.backends import cuda

from ..call import Call, Result, with_causal_triangle
from ..kernels.reference import reference_attention
from ..precision import Precision
from .base import HALF_DTYPES, Backend, Limits, Operands, nvidia_generation

# What SDPA makes of a hidden key in a boolean mask. cuDNN gets a finite number from it.
HIDDEN = {"cudnn": torch.finfo(torch.float16).min, "efficient": -torch.inf}
BIAS_ALIGNMENT = 16  # Elements between the rows of the memory-efficient kernel's bias.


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
        """The last takes every call. The memory-efficient kernel is named where it is cuDNN's only rival."""
        general = "math" if call.wants_lse else "default"
        if not nvidia_generation(call.device) or call.head_dim % 8 or call.scale <= 0:
            return (general,)
        masked = call.mask is not None
        if _working_dtype(call) != call.q.dtype:
            return (general,)
        if (masked and (call.wants_lse or call.causal)) or (call.causal and call.queries != call.keys):
            return (general,)
        q, k, v = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
        params = cuda.SDPAParams(q, k, v, None, 0.0, call.causal, call.group > 1)
        cudnn, flash = cuda.can_use_cudnn_attention(params), not masked and cuda.can_use_flash_attention(params)
        efficient = cudnn and not flash and not call.wants_lse and cuda.can_use_efficient_attention(params)
        usable = {"cudnn": cudnn, "flash": flash, "efficient": efficient and call.group == 1}
        return (*(name for name in usable if usable[name]), general)

    def run(self, operands: Operands, call: Call, variant: str) -> Result:
        q, k, v, _ = operands
        if variant == "default":
            return _sdpa(q, k, v, call), None
        if variant == "math":
            wide = torch.promote_types(_working_dtype(call), torch.float32)
            out, lse = reference_attention(call.q, call.k, call.v, call.mask, call.scale, call.causal, wide)
            return out.transpose(1, 2), lse
        mask = None if call.mask is None else _unexpanded(call.mask)
        bias = None if mask is None else _bias(mask, call, HIDDEN[variant])
        if variant == "cudnn":
            out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
                q, k, v, bias, call.wants_lse, is_causal=call.causal, scale=call.scale
            )
        elif variant == "efficient":
            bias = None if bias is None else bias.expand(*q.shape[:3], -1)
            out, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
                q, k, v, bias, False, is_causal=call.causal, scale=call.scale
            )
        else:
            out, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(
                q, k, v, is_causal=call.causal, scale=call.scale
            )
        if mask is not None:
            out.masked_fill_(_sees_no_key(mask), 0)
        return out, lse.reshape(q.shape[:3]) if call.wants_lse else None


def _sdpa(q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
    mask, causal, scale = call.mask, call.causal, call.scale
    if scale <= 0:  # The fused kernels scale after masking and after taking the maximum.
        q, scale = q * scale, 1.0
    if causal and mask is not None:
        mask, causal = with_causal_triangle(mask, torch.arange(call.queries, device=q.device), call.keys), False
    if mask is not None and mask.dtype != torch.bool:
        q, k, v, mask = (x.to(_working_dtype(call)) for x in (q, k, v, _unexpanded(mask)))
    if mask is not None and (mask.shape[3] != call.keys or mask.stride(3) != 1 or mask.data_ptr() % 16):
        mask = mask.expand(*mask.shape[:3], call.keys).clone(memory_format=torch.contiguous_format)
    if call.group > 1:  # Otherwise SDPA may turn to the kernel that holds every score in memory.
        k, v = (x.repeat_interleave(call.group, dim=1) for x in (k, v))
    # The op, since some node packs replace the function of that name with SageAttention for the whole process.
    out = torch.ops.aten.scaled_dot_product_attention.default(q, k, v, mask, is_causal=causal, scale=scale)
    if mask is not None and mask.dtype == torch.bool and q.is_cuda:
        out.masked_fill_(_sees_no_key(mask), 0)
    return out


def _sees_no_key(mask: Tensor) -> Tensor:
    """cuDNN gives such a row an average, and not zeros."""
    return ~mask.any(3, keepdim=True) if mask.dtype == torch.bool else mask.amax(3, keepdim=True).isneginf()


def _unexpanded(mask: Tensor) -> Tensor:
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]


def _working_dtype(call: Call) -> torch.dtype:
    """The fused kernels want the mask in Q's dtype. Rounded to bf16, a bias of 1,000 is off by up to 2."""
    return call.q.dtype if call.mask is None else torch.promote_types(call.q.dtype, call.mask.dtype)


def _bias(mask: Tensor, call: Call, hidden: float) -> Tensor:
    """Additive, in Q's dtype, with dense and aligned rows. It is copied only if it is not so already."""
    aligned = not any(stride % BIAS_ALIGNMENT for stride in mask.stride()[:3]) and mask.data_ptr() % 16 == 0
    if mask.dtype == call.q.dtype and mask.shape[3] == call.keys and mask.stride(3) == 1 and aligned:
        return mask
    bias = call.q.new_zeros(*mask.shape[:3], call.keys + -call.keys % BIAS_ALIGNMENT)[..., : call.keys]
    if mask.dtype == torch.bool:
        return bias.masked_fill_(~mask, hidden)
    return bias.copy_(mask)
