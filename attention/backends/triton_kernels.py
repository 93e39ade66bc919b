"""Our own kernels: INT8 QK, with PV in fp16 (`triton_int8`), FP8 (`triton_fp8`) or INT8 (`triton_int8_pv`)."""

import functools
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import torch

from ..call import Call, Result
from ..kernels.tiles import INTERPRETED, MMA_HEAD_DIMS, Tiles, mma_tiles, multiplies_fp8
from ..precision import Precision
from .base import HALF_DTYPES, Backend, Limits, Operands, gpu_problems, import_library, interpreted, nvidia_generation

KERNELS = Path(__file__).parents[1] / "kernels"


class TritonKernels(Backend):
    sets_alarm = True
    cure = "update torch and Triton, and report this if it stays"
    strikes = 2  # Its trial includes seconds of compiling, in which a user may well close ComfyUI.
    limits = Limits(
        layouts=("NHD", "HND"),
        head_dims=range(1, 257),
        dtypes=(*HALF_DTYPES, torch.float32),
        masks=True,
        causal="any",
        lse=True,
        gqa=True,
        side_streams=True,
        any_strides=True,
        offsets_64_bit=True,
    )

    def __init__(self, fp8: bool) -> None:
        self.fp8 = fp8
        self.name = "triton_fp8" if fp8 else "triton_int8"
        self._tiles: dict[str, Tiles] = {}

    def grade(self, device: torch.device) -> Precision:
        return Precision.balanced if self.fp8 else Precision.high

    def device_problems(self, device: torch.device) -> list[str]:
        if interpreted(device):
            return []
        if self.fp8:
            return gpu_problems(device, range(89, 200), "an NVIDIA GPU with FP8 (RTX 40 or newer)")
        return gpu_problems(device, range(80, 200), "an NVIDIA GPU of the RTX 30 series or newer")

    def library(self) -> ModuleType:
        import_library("install the Triton that matches your torch (triton-windows on Windows)", "triton")
        return import_library("Triton 3.3 or newer is needed", f"{__package__.rpartition('.')[0]}.kernels.launch")

    @functools.cached_property
    def _launch(self) -> ModuleType:
        return self.library()

    def library_problems(self, device: torch.device) -> list[str]:
        capability = divmod(nvidia_generation(device), 10)
        if not self.fp8 or interpreted(device) or multiplies_fp8(capability, self.library().TRITON):
            return []
        return ["this Triton has no FP8 product for this GPU; update torch and Triton, or choose `triton_int8`"]

    def build(self) -> str:
        changed = max(int(file.stat().st_mtime) for file in KERNELS.glob("*.*"))
        return f"{import_library('', 'triton').__version__}@{changed}" + "-mma-v2" * self._launch.WITHOUT_WGMMA

    def variants(self, call: Call) -> tuple[str, ...]:
        choices: tuple[Tiles, ...] = (INTERPRETED,)
        if call.device.type == "cuda":
            capability = torch.cuda.get_device_capability(call.device)
            choices = self.library().tiles_for(call, capability, self.fp8)
        self._tiles.update({tiles.name: tiles for tiles in choices})
        return tuple(tiles.name for tiles in choices)

    def run(self, operands: Operands, call: Call, variant: str) -> Result:
        q, k, v = operands[:3] if operands.layout == "NHD" else (x.transpose(1, 2) for x in operands[:3])
        if not (q is call.q and k is call.k and v is call.v):
            call = replace(call, q=q, k=k, v=v)
        out, lse = self._launch.quantised_attention(call, self.fp8, self._tiles[variant])
        return out if operands.layout == "NHD" else out.transpose(1, 2), lse


class IntegerValues(TritonKernels):
    """The `mma.sync` kernel with both products in INT8. No other kernel has that form, so the limits are its own."""

    limits = replace(TritonKernels.limits, head_dims=MMA_HEAD_DIMS, dtypes=HALF_DTYPES, causal="never")

    def __init__(self) -> None:
        super().__init__(fp8=False)
        self.name = "triton_int8_pv"
        self._tiles[""] = mma_tiles(integer_values=True)

    def grade(self, device: torch.device) -> Precision:
        return Precision.balanced  # 1.6% on random inputs, but 3.4% behind a sink.

    def device_problems(self, device: torch.device) -> list[str]:
        return gpu_problems(device, range(80, 200), "an NVIDIA GPU of the RTX 30 series or newer")

    def library_problems(self, device: torch.device) -> list[str]:
        if self._launch.nvrtc.version() >= self._launch.OLDEST_NVRTC:
            return []
        return ["this torch has no NVRTC of CUDA 12.6 or newer to compile it; update torch"]

    def refusals(self, call: Call) -> list[str]:
        return super().refusals(call) + ["takes no mask that differs between queries"] * (call.mask_kind == "full")

    def variants(self, call: Call) -> tuple[str, ...]:
        return ("",)
