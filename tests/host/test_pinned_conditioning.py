from unittest.mock import Mock

import comfy.model_management
import pytest
import torch

from sagepatch.nodes.host.pinned_conditioning import pinned
from support.host import patched
from support.tensors import DEVICE

LONG_PROMPT = (512, 64)


@pytest.fixture
def pinning(monkeypatch):
    """Without a GPU nothing can be pinned, so ordinary memory stands in."""
    empty_like = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda x, pin_memory: empty_like(x, pin_memory=DEVICE.type == "cuda"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool], ids=str)
def test_a_large_tensor_is_copied_whole(pinning, dtype):
    text = torch.randn(2, 512, 4096).relu().to(dtype)[1:]
    copy, other = pinned([text, None])
    assert copy.data_ptr() != text.data_ptr() and torch.equal(copy, text) and other is None


def test_all_else_is_passed_on(pinning):
    text = torch.zeros(512, 4096)
    views = (text[0], text[:, ::2], text.cfloat().conj(), text._neg_view())
    for other in (*views, torch.empty(2**25), text.to("meta"), text.clone().requires_grad_(), 7):
        assert pinned(other) is other


def test_a_lack_of_pinned_memory_is_no_error(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", Mock(side_effect=torch.OutOfMemoryError))
    text = torch.zeros(512, 4096)
    assert pinned(text) is text


@pytest.mark.gpu
def test_the_prompt_reaches_the_host_pinned_unless_the_user_forbids_it(flux, monkeypatch):
    model, seen, upload = patched(flux.model, "native"), [], flux.model.model._apply_model

    def watch(_, x, t, c_concat, c_crossattn, *rest, **conditions):
        seen.append(c_crossattn.is_pinned())
        return upload(x, t, c_concat, c_crossattn, *rest, **conditions)

    monkeypatch.setattr(type(flux.model.model), "_apply_model", watch)
    with_pinning = flux.sample(model, text=LONG_PROMPT)
    monkeypatch.setattr(comfy.model_management, "MAX_PINNED_MEMORY", -1)
    assert torch.equal(flux.sample(model, text=LONG_PROMPT).latent, with_pinning.latent)
    assert seen == [True, True, False, False]
