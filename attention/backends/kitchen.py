"""Comfy Kitchen's INT8 attention. It comes with newer ComfyUI, needs no Triton, and runs on Turing and RDNA3."""

from types import ModuleType

import torch

from ..call import Call, Result
from ..precision import Precision
from .base import HALF_DTYPES, Backend, Limits, Operands, import_library

CURE = "update ComfyUI, which brings its own comfy-kitchen"


class Kitchen(Backend):
    name = "kitchen"
    limits = Limits(
        layouts=("HND",),
        head_dims=range(1, 257),
        dtypes=(*HALF_DTYPES, torch.float32),
        masks=True,
        gqa=True,
        side_streams=True,
    )

    def library(self) -> ModuleType:
        return import_library(CURE, "comfy_kitchen")

    def grade(self, device: torch.device) -> Precision:
        # 8-bit PV: 1.7% on random inputs, which leaves too little of the 2% that `high` allows its worst head.
        return Precision.balanced

    def device_problems(self, device: torch.device) -> list[str]:
        return [] if device.type == "cuda" else [f"it needs a GPU, and the model runs on the {device.type} device"]

    def library_problems(self, device: torch.device) -> list[str]:
        if not hasattr(self.library(), "int8_attention"):
            return [f"this comfy-kitchen has no INT8 attention; {CURE}"]
        if not self.library().int8_attention_is_available(device):
            return ["comfy-kitchen has no INT8 attention for this GPU; it needs RTX 20 or RDNA3 and a recent driver"]
        return []

    def refusals(self, call: Call) -> list[str]:
        return super().refusals(call) + ["needs a positive scale"] * (call.scale <= 0)

    def run(self, operands: Operands, call: Call, variant: str) -> Result:
        return self.library().int8_attention(*operands[:3], scale=call.scale, attn_mask=call.mask), None
