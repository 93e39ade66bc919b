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


def test_kernels_get_short_names():
    with config.applied(config.SAFE):
        assert torch._inductor.config.triton.descriptive_names is False
    assert torch._inductor.config.triton.descriptive_names


@pytest.mark.parametrize("per_thread", [False, True])
def test_an_inner_setting_ends_before_the_outer_one(monkeypatch, per_thread):
    monkeypatch.setattr(config, "_config_is_per_thread", lambda: per_thread)
    key, before = (config.DYNAMO, "recompile_limit"), torch._dynamo.config.recompile_limit
    with config.applied({key: 20}):
        with config.applied({key: 30}):
            assert torch._dynamo.config.recompile_limit == 30
        assert torch._dynamo.config.recompile_limit == 20
    assert torch._dynamo.config.recompile_limit == before
