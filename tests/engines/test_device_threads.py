"""ComfyUI's own multi-GPU sampling, which runs one thread for each device."""

import threading
import time

import pytest
import torch

from sagepatch.attention import attend, plan, recording
from sagepatch.attention.call import Call
from sagepatch.runtime.current import current
from support.host import Fixture, patched
from support.planted import Planted, slow_down_native
from support.tensors import DEVICE, bound, error, present_backends, qkv

CALLS = 6  # In one pass through the small Wan.


@pytest.mark.skipif(DEVICE.type != "cpu", reason="two numbered CPU devices stand in for two cards")
def test_each_device_gets_the_kernel_that_is_fastest_on_it(plant, only_native, fresh_cache, monkeypatch):
    """The host's scheduler and threads are real. A CPU tensor forgets its device's number, so its thread keeps it."""
    import comfy.model_management
    import comfy.multigpu

    cards, thread, served = [torch.device("cpu", 0), torch.device("cpu", 1)], threading.local(), set()
    monkeypatch.setattr(comfy.model_management, "get_all_torch_devices", lambda exclude_current: cards)
    monkeypatch.setattr(comfy.model_management, "set_torch_device", lambda device: setattr(thread, "card", device))
    monkeypatch.setattr(
        Call, "device", property(lambda call: getattr(thread, "card", cards[0]), lambda *_: None), False
    )
    monkeypatch.setattr(plan, "describe_device", str)
    slow_down_native(monkeypatch, 0.03)

    def fast_on(card):
        def run(out, call, number):
            time.sleep(0 if call.device == card else 0.03)
            if current.attention.step == 2:  # Nothing is measured any more.
                served.add((card, call.device))
            return out

        return run

    for card in cards:
        plant(Planted(f"fast_on_{card.index}", fast_on(card), grade="exact"))
    wan = Fixture("wan")
    wan.model.load_device = cards[0]
    with torch.inference_mode():
        model = comfy.multigpu.create_multigpu_deepclones(patched(wan.model, "auto"), max_gpus=2)
    sampled = wan.sample(model, cfg=3.0)

    assert sampled.attention["calls"] == {"fast_on_0": 2 * CALLS, "fast_on_1": 2 * CALLS}
    assert served == {(card, card) for card in cards}
    assert len(list(fresh_cache.glob("plans/*.json"))) == 4  # Self- and cross-attention, on each.
    wan.assert_matches_stock(sampled, 1e-4, cfg=3.0)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", present_backends())
def test_a_call_on_a_second_card_leaves_the_current_device_alone(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is no second GPU")
    q, k, v = (x.to("cuda:1") for x in qkv(1024, 1024, dim=128))
    with torch.cuda.device(0), recording(checks=False) as report:
        out = attend(q, k, v, backend=backend, precision="fast")
        assert torch.cuda.current_device() == 0
    assert report.calls_by_backend() == {backend: 1} and error(out, q, k, v) < bound(backend)
