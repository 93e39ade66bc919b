"""What the flag leaves exact. tests/server has the flag on a real command line."""

import sys

import comfy.ldm.modules.attention as host
import comfy.sampler_helpers
import pytest
import torch

from sagepatch.attention import recording
from sagepatch.nodes.host import early_start, launch_flag
from support.host import listening, with_controlnet
from support.planted import Planted


@pytest.fixture
def take_over(plant, monkeypatch):
    """Undone after the test."""
    monkeypatch.setattr(comfy.sampler_helpers, "prepare_model_patcher", comfy.sampler_helpers.prepare_model_patcher)
    monkeypatch.setattr(launch_flag.args, "use_sage_attention", False)
    for module in list(sys.modules.values()):
        for name in set(launch_flag.HOST_FUNCTIONS) & set(getattr(module, "__dict__", ())):
            monkeypatch.setattr(module, name, getattr(module, name))
    monkeypatch.setattr(early_start, "claimed", True)
    monkeypatch.setitem(sys.modules, "sageattention", None)

    def with_setting(setting):
        monkeypatch.setenv(early_start.SETTING, setting)
        with listening() as records:
            launch_flag.take_over()
        return "\n".join(record.getMessage() for record in records)

    return with_setting


def test_controlnets_and_whatever_runs_outside_the_model_stay_exact(small, plant, take_over):
    unet, planted = small("sd15"), plant(Planted())
    assert "sageattention is not installed, so --use-sage-attention uses SagePatch's own" in take_over("planted")
    assert unet.sample(conditions=with_controlnet(unet)).attention["calls"] == {"planted": 12}
    with recording() as report:  # As a VAE or a text encoder calls it.
        host.optimized_attention(*torch.randn(3, 1, 200, 64), 2)
    assert not report.calls and len(planted.handed) == 12


def test_a_bad_setting_is_named_and_ignored(wan, take_over):
    assert "SAGEPATCH_LAUNCH_FLAG is ignored. Unknown backend 'fastest'" in take_over("fastest")
    assert sum(wan.sample().attention["calls"].values()) == 12
