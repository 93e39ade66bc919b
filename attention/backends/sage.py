"""The `sageattention` package, 1.0.6 and 2.x.

Every function there takes **kwargs and ignores what it does not know, so only declared limits count.
"""

from collections.abc import Container, Mapping
from dataclasses import replace
from types import ModuleType

import torch

from ..call import Call, Result
from ..precision import Precision
from .base import Backend, Limits, Operands, gpu_problems, import_library, interpreted, nvidia_generation

# Masks are left out even for the Triton entry: it misreads float masks, and a hidden first tile gives NaN.
# Under one tile of keys, the CUDA kernels can read stale shared memory.
SAGE_2 = Limits(layouts=("NHD", "HND"), head_dims=range(1, 129), causal="square", lse=True, gqa=True, fewest_keys=64)
# The unused slots of a ragged last tile enter its softmax: 28% error at 77 keys.
SAGE_1 = replace(SAGE_2, head_dims=(64, 96, 128), lse=False, keys_multiple_of=64, side_streams=True)
FP8_CARDS = "an RTX 40, RTX 50 or Hopper GPU"


class Sage(Backend):
    """`sageattn`, which picks a kernel by the GPU."""

    name = "sage"
    limits = SAGE_2

    def library(self) -> ModuleType:
        return import_library("install a SageAttention build that matches your torch and CUDA", "sageattention")

    def _is_version_2(self) -> bool:
        return hasattr(self.library(), "sageattn_qk_int8_pv_fp16_triton")

    def grade(self, device: torch.device) -> Precision:
        return Precision.balanced if nvidia_generation(device) >= 89 and self._is_version_2() else Precision.high

    def device_problems(self, device: torch.device) -> list[str]:
        return [] if interpreted(device) else gpu_problems(device, range(75, 200), "an NVIDIA RTX GPU")

    def limits_on(self, device: torch.device) -> Limits:
        return SAGE_2 if self._is_version_2() else SAGE_1

    def run(self, operands: Operands, call: Call, variant: str) -> Result:
        if not self._is_version_2():  # Its own smoothing would write to the caller's K.
            centred = operands.k - operands.k.mean(operands.layout.index("N") + 1, keepdim=True)
            return self._call("sageattn", operands._replace(k=centred), call, smooth_k=False)
        return self._call("sageattn", operands, call)

    def _call(self, entry: str, operands: Operands, call: Call, **options: object) -> Result:
        q, k, v, layout = operands
        if call.scale <= 0:  # The kernels take the row maximum before they scale.
            q, call = q * call.scale, replace(call, scale=1.0)
        result = getattr(self.library(), entry)(
            q, k, v, tensor_layout=layout, is_causal=call.causal, sm_scale=call.scale, return_lse=call.wants_lse,
            **options,
        )  # fmt: skip
        return result if call.wants_lse else (result, None)


class SageEntry(Sage):
    """One kernel of SageAttention 2, by name."""

    def __init__(
        self,
        name: str,
        entry: str,
        generations: Container[int],
        cards: str,
        accumulator: str = "",
        hopper_entry: str = "",
    ) -> None:
        self.name, self._generations, self._cards = name, generations, cards
        self._entries: Mapping[bool, str] = {False: entry, True: hopper_entry or entry}
        self._accumulator = accumulator

    def _entry(self, device: torch.device) -> str:
        return self._entries[nvidia_generation(device) == 90]

    def grade(self, device: torch.device) -> Precision:
        return Precision.balanced if "fp8" in self.name else Precision.high

    def device_problems(self, device: torch.device) -> list[str]:
        return gpu_problems(device, self._generations, self._cards)

    def library_problems(self, device: torch.device) -> list[str]:
        if hasattr(self.library(), self._entry(device)):
            return []
        return ["the installed sageattention has no such kernel; install SageAttention 2.2 or choose `sage`"]

    def run(self, operands: Operands, call: Call, variant: str) -> Result:
        options = {"pv_accum_dtype": self._accumulator} if self._accumulator else {}
        if nvidia_generation(call.device) >= 120:
            options["qk_quant_gran"] = "per_warp"  # The per-thread quantiser does not run there.
        return self._call(self._entry(call.device), operands, call, **options)


_PREFIX = "sageattn_qk_int8_pv_"
# The two fp16 entries abort the process on RTX 50 cards.
ENTRIES = (
    SageEntry("sage_fp16_cuda", _PREFIX + "fp16_cuda", range(80, 91), "an RTX 30, RTX 40 or Hopper GPU", "fp32"),
    SageEntry("sage_fp16_triton", _PREFIX + "fp16_triton", range(75, 91), "an RTX 20 to 40 or Hopper GPU"),
    SageEntry(
        "sage_fp8_cuda", _PREFIX + "fp8_cuda", (89, 90, 120, 121), FP8_CARDS, "fp32+fp32", _PREFIX + "fp8_cuda_sm90"
    ),
    SageEntry("sage_fp8_cuda++", _PREFIX + "fp8_cuda", (89, 90, 120, 121), FP8_CARDS, "fp32+fp16"),
)
