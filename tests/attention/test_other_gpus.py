"""Every tile configuration, compiled ahead of time for the cards that offer it. Nothing is run."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sagepatch.attention.kernels import launch, mma_launch
from sagepatch.attention.kernels.tiles import multiplies_fp8
from support import sass
from support.mma import FORMS
from support.tensors import INT8_PV

SCRIPT = Path(__file__).parents[1] / "support" / "compile_ahead.py"
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
# The Hopper kernel parks addresses on the stack between blocks of queries. An accumulator there is 192 bytes more.
SPILLED_BYTES = {"hopper": 320}
PORTABLE_SPILL = 0 if launch.TRITON >= (3, 6) else 48  # What Triton 3.4 leaves, at its worst.
# Each form's second product, and the most instructions for a score in its inner loop.
MMA_PRODUCTS = {
    INT8_PV: ("IMMA.16832.U8.U8", 13.75),
    "triton_int8/mma": ("HMMA.16816.F16", 16.5),
    "triton_fp8/mma": ("QMMA.16832.F16.E4M3.E4M3", 13),
}


def compiled(*cases):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DEFAULT_FP_FUSION"] = "0"  # As from Triton 3.10 on.
    return json.loads(subprocess.check_output([sys.executable, SCRIPT, json.dumps(cases)], env=environment))


@pytest.mark.parametrize("generation", SHARED_KIB)
def test_instructions_registers_and_shared_memory(generation):
    has_fp8 = multiplies_fp8(divmod(generation, 10), launch.TRITON)
    kernels = compiled(*([generation, fp8, 128, ""] for fp8 in {False, has_fp8}))
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_KIB[generation] * 1024 and kernel["fuses"], kernel
    assert any(kernel["kernel"] == "redo_exactly" for kernel in kernels)
    attending = [kernel for kernel in kernels if kernel["kernel"].startswith("attend")]
    assert len(attending) >= 2
    for kernel in attending:
        instructions, fp8 = " ".join(kernel["instructions"]), kernel["case"][1]
        product = (".f16" if kernel["tiles"].endswith("h") else ".f32") + (".e4m3.e4m3" if fp8 else ".f16.f16")
        assert ".s32.s8.s8" in instructions and product in instructions, kernel
        assert ("wgmma" in instructions) == (generation == 90), kernel
        assert kernel["spilled"] <= SPILLED_BYTES.get(kernel["tiles"], PORTABLE_SPILL), kernel
    assert any(kernel["tiles"] == "hopper" for kernel in attending) == (generation == 90 and launch.HAS_GLUON)


def test_the_largest_call_fits_a_geforce_cards_shared_memory():
    kernels = compiled([86, False, 256, "fp32 full causal lse"], [89, True, 256, "fp32 full causal lse"])
    assert {kernel["case"][0] for kernel in kernels} == {86, 89}
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_KIB[86] * 1024


@pytest.mark.parametrize(("generation", "options"), [(86, "sparse fp32 keys"), (90, "sparse"), (120, "sparse")])
def test_sparse_attentions_kernels_compile_and_fit(generation, options):
    if generation == 90 and not launch.HAS_GLUON:
        pytest.skip("needs Gluon")
    kernels = compiled([generation, False, 128, options])
    assert {"regroup_score", "route_lists", "audit_heads"} < {kernel["kernel"] for kernel in kernels}
    assert all(kernel["shared"] <= SHARED_KIB[generation] * 1024 for kernel in kernels), kernels
    assert all(kernel["spilled"] <= SPILLED_BYTES["hopper"] for kernel in kernels if "attend" in kernel["kernel"])


@pytest.mark.parametrize("generation", [86, 89, 120])
@pytest.mark.parametrize("form", FORMS)
def test_the_mma_kernels_instructions_registers_and_shared_memory(form, generation):
    fp8, tiles = FORMS[form]
    if fp8 and generation < 89:
        pytest.skip("no FP8")
    product, most_a_score = MMA_PRODUCTS[form]
    rarer = [(torch.bfloat16, 128, True), (torch.float16, 64, False)] if form == INT8_PV else []
    for dtype, dim, listed in ((torch.bfloat16, 128, False), *rarer):
        cubin = mma_launch.cubin(generation, dtype, dim, fp8, tiles, listed)
        usage, loop = sass.dump(cubin, "-res-usage"), sass.inner_loop(cubin)
        assert {name for name in loop if "MMA" in name} == {"IMMA.16832.S8.S8", product}
        assert re.search(r"STACK:(\d+)", usage)[1] == "0", (dim, listed, usage)
        assert mma_launch.shared_bytes(dim, fp8, tiles) <= SHARED_KIB[86] * 1024
        scores_a_lane = tiles.rows * tiles.keys / (32 * tiles.warps)
        assert len(loop) / scores_a_lane <= most_a_score, (dim, listed)
