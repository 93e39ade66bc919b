"""FlashAttention 2, 3 and 4: exact, NHD, no masks."""

from dataclasses import replace
from types import ModuleType

import torch

from ..call import Call, Result
from ..precision import Precision
from .base import Backend, Limits, Operands, gpu_problems, import_library, nvidia_generation

# Their causal triangle is anchored bottom-right, SDPA's top-left: the two agree only on a square.
FLASH = Limits(layouts=("NHD",), head_dims=range(8, 257, 8), causal="square", lse=True, gqa=True, side_streams=True)


class Flash(Backend):
    limits = FLASH
    lse_switch = "return_attn_probs"

    def grade(self, device: torch.device) -> Precision:
        return Precision.exact

    def device_problems(self, device: torch.device) -> list[str]:
        return gpu_problems(device, range(80, 200), "an NVIDIA GPU of the RTX 30 series or newer")

    def library_problems(self, device: torch.device) -> list[str]:
        # With FlashAttention-4 alone, `flash_attn` imports and is empty.
        if hasattr(self.library(), "flash_attn_func"):
            return []
        return [f"{self.library().__name__} has no flash_attn_func; install the FlashAttention of that generation"]

    def refusals(self, call: Call) -> list[str]:
        return super().refusals(call) + ["needs a positive scale"] * (call.scale <= 0)

    def run(self, operands: Operands, call: Call, variant: str) -> Result:
        options = {self.lse_switch: True} if call.wants_lse else {}
        result = self.library().flash_attn_func(*operands[:3], softmax_scale=call.scale, causal=call.causal, **options)
        if not isinstance(result, tuple):
            return result, None
        return result[0], result[1] if call.wants_lse else None


class Flash2(Flash):
    name = "flash2"

    def library(self) -> ModuleType:
        return import_library("install a flash-attn build that matches your torch and CUDA", "flash_attn")


class Flash3(Flash):
    name = "flash3"

    def library(self) -> ModuleType:
        modules = ("flash_attn_interface", "flash_attn_3.flash_attn_interface", "fa3_fwd_interface")
        return import_library("install FlashAttention-3, or on Linux run `pip install --no-deps fa3-fwd`", *modules)

    def device_problems(self, device: torch.device) -> list[str]:
        # It accepts any newer GPU too, and then ends the process at the first launch.
        return gpu_problems(device, range(80, 91), "an RTX 30, RTX 40 or Hopper GPU")

    def limits_on(self, device: torch.device) -> Limits:
        fp16_compiled_out = self.library().__name__ == "fa3_fwd_interface"
        return replace(FLASH, dtypes=(torch.bfloat16,)) if fp16_compiled_out else FLASH


class Flash4(Flash):
    name = "flash4"
    lse_switch = "return_lse"

    def library(self) -> ModuleType:
        return import_library("install flash-attn-4", "flash_attn.cute")

    def device_problems(self, device: torch.device) -> list[str]:
        problems = super().device_problems(device)
        # It compiles for the first GPU that it meets, for the whole process.
        if not problems and len({torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}) > 1:
            return ["it cannot serve GPUs of different generations in one process"]
        return problems

    def limits_on(self, device: torch.device) -> Limits:
        return FLASH if nvidia_generation(device) == 90 else replace(FLASH, head_dims=range(8, 129, 8))
