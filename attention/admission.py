"""The trial that a kernel must pass before its first use in a process.

Version numbers do not tell a broken build from a good one. The trial has the real call's dtype, head size
and options, so it compiles nothing that the call would not.
"""

import math
from dataclasses import replace

import torch

from ..runtime.errors import describe, is_gpu_fault, is_out_of_memory
from . import crashes
from .backends.base import Candidate
from .call import Call
from .handover import run_candidate
from .kernels.reference import reference_attention, worst_head_error
from .request import Request

# (queries, keys): one tile and a bit; then several tiles, with a remainder in the upper half of the last.
AWKWARD_LENGTHS = ((45, 77), (190, 333))
# Twice the grade's bound: a broken build is off by 13% to 100%, and the user's own data is held to the bound itself.
SLACK = 2
LSE_TOLERANCE = 0.1


def objection(candidate: Candidate, like: Call) -> str | None:
    """Why the candidate must not serve calls like this one, or None."""
    backend, device = candidate.backend, like.device
    if crash := crashes.earlier_crash(backend, device):
        return crash
    try:
        with crashes.watched(backend, device, (candidate.name, like.features)):
            for queries, keys in AWKWARD_LENGTHS:
                if fault := _fault(candidate, awkward_call(candidate, like, queries, keys)):
                    return f"in its self-test {fault}; {backend.cure}"
    except Exception as error:
        if is_gpu_fault(error) or is_out_of_memory(error):
            raise
        return f"its self-test raised {describe(error)}; {backend.cure}"
    return None


def awkward_call(candidate: Candidate, like: Call, queries: int, keys: int) -> Call:
    limits = candidate.backend.limits_on(like.device)
    keys = math.ceil(max(keys, limits.fewest_keys) / limits.keys_multiple_of) * limits.keys_multiple_of
    if limits.only_self_attention:  # Sparse attention regroups a longer run in several pieces.
        queries = keys = 3 * keys
    if like.causal and like.queries == like.keys:
        queries = keys
    generator = torch.Generator().manual_seed(keys)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu")

    q = normal(1, queries, 4 if like.group > 1 else 2, like.head_dim)
    k = normal(1, keys, 2, like.head_dim) + normal(1, 1, 2, like.head_dim)
    v = normal(1, keys, 2, like.v.shape[3]) + 0.1
    mask = None
    if like.mask is not None:
        mask = normal(1, 1, queries if like.mask_kind == "full" else 1, keys)
        mask[..., 8:40] = -torch.inf
        mask[:, :, 3:4] = -torch.inf  # A row that sees no key.
        mask = (mask > -1 if like.mask.dtype == torch.bool else mask).to(like.device, like.mask.dtype)
    q, k, v = (x.to(like.device, like.q.dtype) for x in (q, k, v))
    return Call(q, k, v, mask, 0.7 * like.head_dim**-0.5, like.causal, like.wants_lse)


def _fault(candidate: Candidate, call: Call) -> str | None:
    handed = replace(call, q=call.q.clone(), k=call.k.clone(), v=call.v.clone())
    out, lse = run_candidate(candidate, handed, Request())
    if not all(map(torch.equal, (handed.q, handed.k, handed.v), (call.q, call.k, call.v))):
        return "it wrote to its inputs"
    # On the CPU, where no TF32 or fp16-accumulation flag can coarsen the reference.
    mask = None if call.mask is None else call.mask.cpu()
    exact, exact_lse = reference_attention(call.q.cpu(), call.k.cpu(), call.v.cpu(), mask, call.scale, call.causal)
    error = worst_head_error(out.cpu(), exact)
    if error > SLACK * candidate.backend.grade(call.device).bound(call.q.dtype):
        return f"its result was {f'{error:.0%} off' if error < math.inf else 'not finite'} at {call.keys} keys"
    if lse is not None and not torch.allclose(lse.cpu().double(), exact_lse, rtol=0, atol=LSE_TOLERANCE):
        return "its LSE was wrong"
    return None
