"""SageAttention 3: FP4, on RTX 50 cards."""

from types import ModuleType

import torch

from ..call import Call, Result
from ..precision import Precision
from .base import Backend, Limits, Operands, gpu_problems, import_library

# Per-block means need an fp32 table of batch x heads x queries / 128 x keys; 9 GiB at 56 heads of 74,000 tokens.
LARGEST_MEAN_TABLE = 2**28


class Sage3(Backend):
    name = "sage3"
    limits = Limits(layouts=("HND",), head_dims=(64, 128), causal="square", fewest_keys=128, side_streams=True)

    def library(self) -> ModuleType:
        return import_library("build SageAttention 3 for your torch and CUDA", "sageattn3")

    def grade(self, device: torch.device) -> Precision:
        return Precision.fast

    def device_problems(self, device: torch.device) -> list[str]:
        return gpu_problems(device, (120, 121), "an RTX 50 GPU")

    def run(self, operands: Operands, call: Call, variant: str) -> Result:
        q, k, v, _ = operands
        # It ignores any scale but the default, and centres the K that it is given in place.
        if (correction := call.scale * call.head_dim**0.5) != 1:
            q = q * correction
        table = call.batch * call.heads * (call.queries // 128 + 1) * call.keys
        out = self.library().sageattn3_blackwell(
            q, k.clone(), v, is_causal=call.causal, per_block_mean=table <= LARGEST_MEAN_TABLE
        )
        return out, None
