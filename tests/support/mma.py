"""The forms of the `mma.sync` kernel, by the names under which `auto` times them."""

import pytest
import torch

from sagepatch.attention.kernels.tiles import mma_tiles

from .tensors import INT8_PV

FORMS = {  # What `quantised_attention` takes.
    INT8_PV: (False, mma_tiles(integer_values=True)),
    "triton_int8/mma": (False, mma_tiles()),
    "triton_fp8/mma": (True, mma_tiles()),
}
# For the `backend` fixture. The stand-in for a GPU is too slow for the tests that all kernels share.
MMA = [pytest.param(name, marks=pytest.mark.gpu) for name in FORMS]
MMA_VARIANTS = MMA[1:]  # Those that are one of several kernels of their backend.


def skip_without_fp8(fp8):
    if fp8 and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
