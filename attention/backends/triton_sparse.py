"""`triton_sparse`: our kernels on the tiles that matter, with summaries for the rest."""

import functools
from dataclasses import replace
from types import ModuleType

import torch

from ..call import Call, Result
from ..precision import Precision
from ..sparsity.budgets import FEWEST_TOKENS, Budgets
from .base import Operands
from .triton_kernels import TritonKernels


class TritonSparse(TritonKernels):
    automatic = False  # Its speed depends on the data, so no plan holds it. A site tries it: see sparsity/thinning.py.
    limits = replace(TritonKernels.limits, head_dims=range(1, 129), causal="never", lse=False, only_self_attention=True)

    def __init__(self) -> None:
        super().__init__(fp8=False)
        self.name = "triton_sparse"

    def grade(self, device: torch.device) -> Precision:
        return Precision.fast

    @functools.cached_property
    def _sparse(self) -> ModuleType:
        from ..sparsity import launch

        return launch

    def refusals(self, call: Call) -> list[str]:
        objections = {
            f"needs at least {FEWEST_TOKENS:,} tokens": call.queries == call.keys < FEWEST_TOKENS,
            "takes no mask that differs between queries": call.mask_kind == "full",
        }
        return super().refusals(call) + [reason for reason, holds in objections.items() if holds]

    def variants(self, call: Call) -> tuple[str, ...]:
        return (self._sparse.form_for(call),)

    def run(self, operands: Operands, call: Call, variant: str) -> Result:
        q, k, v = operands[:3] if operands.layout == "NHD" else (x.transpose(1, 2) for x in operands[:3])
        budgets = call.budgets or Budgets.fresh(q)
        out = self._sparse.sparse_attention(replace(call, q=q, k=k, v=v), variant, budgets)
        return out if operands.layout == "NHD" else out.transpose(1, 2), None
