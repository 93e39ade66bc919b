import importlib.util
import sys

import pytest
import torch._inductor.config

from sagepatch.compile_patches import config


@pytest.mark.skipif(not hasattr(torch._inductor.config, "use_static_cuda_launcher"), reason="this torch has none")
@pytest.mark.parametrize("platform", ["win32", "linux"])
def test_the_static_launcher_is_off_on_windows_alone(monkeypatch, platform):
    there = importlib.util.module_from_spec(config.__spec__)
    with monkeypatch.context() as pretending:
        pretending.setattr(sys, "platform", platform)
        config.__spec__.loader.exec_module(there)
    with torch._inductor.config.patch(use_static_cuda_launcher=True), config.applied(there.SAFE):
        assert torch._inductor.config.use_static_cuda_launcher == (platform != "win32")
