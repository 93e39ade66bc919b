"""Compiles what the launcher would launch, for a GPU that is not there, and prints the facts as JSON.

Runs in a process of its own, since the tests' process has Triton's interpreter on.
"""

import json
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

runpy.run_path(str(Path(__file__).parents[2] / "__init__.py"))["_import"]("attention")
from sagepatch.attention.call import Call  # noqa: E402
from sagepatch.attention.kernels import launch, redo  # noqa: E402
from sagepatch.attention.kernels.tiles import mma_tiles, portable_tiles  # noqa: E402
from sagepatch.attention.sparsity import launch as sparse  # noqa: E402
from sagepatch.attention.sparsity.budgets import Budgets  # noqa: E402

dump = runpy.run_path(str(Path(__file__).with_name("sass.py")))["dump"]


class AbsentGpu:
    def __init__(self, generation):
        self.generation = generation

    def get_current_device(self):
        return self.generation

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.generation, 32)


def usage(kernel):
    text = dump(kernel.asm["cubin"], "-res-usage")
    return {
        "registers": int(re.search(r"REG:(\d+)", text)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", text)[1]),
        "fuses": kernel.metadata.enable_fp_fusion,
        "shared": kernel.metadata.shared,
        "instructions": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)[\w.]+", kernel.asm["ptx"]))),
    }


def compile_case(generation, fp8, head_dim, options):
    compiled = []
    triton.runtime.driver.set_active(AbsentGpu(generation))
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=132)
    JITFunction.__getitem__ = lambda self, grid: (
        lambda *args, **kwargs: compiled.append(self.run(*args, grid=grid, warmup=True, **kwargs))
    )
    launch.attend_with_mma = lambda *arguments: None  # NVRTC compiles that one; its packing is Triton's.
    q = torch.zeros(1, 300, 2, head_dim, dtype=torch.float32 if "fp32" in options else torch.bfloat16)
    mask = torch.ones(1, 1, 300, 300, dtype=torch.bool) if "full" in options else None
    mask = torch.ones(1, 1, 1, 300, dtype=q.dtype) if "keys" in options else mask
    call = Call(q, q, q, mask, 0.1, "causal" in options, "lse" in options)
    if "sparse" in options:
        sparse.sparse_attention(call, "hopper" if generation == 90 else "portable", Budgets.fresh(q))
        yield from ({"kernel": kernel.name, **usage(kernel)} for kernel in dict.fromkeys(compiled))
        return
    offered = launch.tiles_for(call, divmod(generation, 10), fp8)
    offered += portable_tiles(divmod(generation, 10), head_dim, fp8, launch.TRITON)
    offered += (mma_tiles(integer_values=True),) * (generation == 86 and not options)
    for tiles in dict.fromkeys(offered):
        out, _ = launch.quantised_attention(call, fp8, tiles)
        if not options:
            flag = torch.zeros(1, dtype=torch.int32)
            redo.redo_if_failed(call, out, flag, torch.zeros(1), 0.05, flag)
        for kernel in compiled:
            case = [generation, fp8, head_dim, options]
            yield {"case": case, "tiles": tiles.name, "kernel": kernel.name, **usage(kernel)}
        compiled.clear()


if __name__ == "__main__":
    print(json.dumps([facts for case in json.loads(sys.argv[1]) for facts in compile_case(*case)]))
