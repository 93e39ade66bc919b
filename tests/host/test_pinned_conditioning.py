import comfy.model_management
import pytest
import torch
from comfy.patcher_extension import WrappersMP

from sagepatch.nodes.host.pinned_conditioning import pinned
from support.host import patched

LONG_PROMPT = (512, 64)


def out_of_pinned_memory(_):
    raise torch.OutOfMemoryError


def test_large_tensors_are_pinned_and_all_else_is_passed_on(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda _: "pinned")
    text, others = torch.zeros(512, 4096), [torch.zeros(768), torch.empty(2**25), torch.zeros(2**20, device="meta"), 7]
    assert pinned(text) == "pinned" and pinned([text, None]) == ["pinned", None]
    assert all(pinned(other) is other for other in others)
    monkeypatch.setattr(torch.Tensor, "pin_memory", out_of_pinned_memory)
    assert pinned(text) is text


@pytest.mark.gpu
def test_the_prompt_reaches_the_host_pinned_unless_the_user_forbids_it(flux, monkeypatch):
    model, seen = patched(flux.model, "native"), []

    def watch(executor, x, t, c_concat, c_crossattn, *rest, **conditions):
        seen.append(c_crossattn.is_pinned())
        return executor(x, t, c_concat, c_crossattn, *rest, **conditions)

    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "watch", watch)
    with_pinning = flux.sample(model, text=LONG_PROMPT)
    monkeypatch.setattr(comfy.model_management, "MAX_PINNED_MEMORY", -1)
    assert torch.equal(flux.sample(model, text=LONG_PROMPT).latent, with_pinning.latent)
    assert seen == [True, True, False, False]
