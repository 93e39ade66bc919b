import pytest
import torch

from sagepatch.attention.backends import BACKENDS
from sagepatch.attention.kernels import launch, mma_launch
from support import mma_on_cpu
from support.mma import FORMS, skip_without_fp8


@pytest.fixture
def mma_anywhere(monkeypatch):
    """Without a GPU, the `mma.sync` kernel's source runs on the CPU."""
    if torch.cuda.is_available():
        return

    def attend(call, packed, result, alarm, fp8, *rest):  # Triton's interpreter keeps FP8 values in fp16.
        packed = packed._replace(v=packed.v.to(torch.float8_e4m3fn)) if fp8 else packed
        mma_launch.attend_with_mma(call, packed, result, alarm, fp8, *rest)

    monkeypatch.setattr(mma_launch, "loaded_kernel", mma_on_cpu.kernel)
    monkeypatch.setattr(launch, "attend_with_mma", attend)


@pytest.fixture
def backend(request, monkeypatch):
    """A backend's name. Given a form of the `mma.sync` kernel, it is that form's backend, which then has no other."""
    name = request.param.partition("/")[0]
    if request.param in FORMS:
        fp8, tiles = FORMS[request.param]
        skip_without_fp8(fp8)
        request.getfixturevalue("fresh_cache")
        monkeypatch.setattr(BACKENDS[name], "_tiles", {tiles.name: tiles})
        monkeypatch.setattr(BACKENDS[name], "variants", lambda call: (tiles.name,))
    return name
