"""The allocation recorder of newer ComfyUI needs a GPU. This stand-in has its rules."""

import contextlib
import threading
import weakref

import comfy.model_prefetch as prefetch
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sagepatch.nodes.host import hook
from sagepatch.nodes.host.allocation_recorder import recorder_known
from sagepatch.runtime.current import one_off
from support.host import compiled, patched, ran_compiled
from support.planted import Planted


class Recording:
    def __init__(self):
        self._comfy_active = self.is_paused = self.is_spoilt = False


class Recorder:
    def __init__(self):
        self.MALLOC_GRAPHS, self.begun = {}, 0

    @property
    def active(self):
        recording = self.MALLOC_GRAPHS.get(threading.get_ident())
        return recording if recording and recording._comfy_active else None

    @property
    def is_recording(self):
        recording = self.MALLOC_GRAPHS.get(threading.get_ident())
        return bool(recording and recording.is_open and not recording.is_paused)

    @contextlib.contextmanager
    def pause_malloc_graph(self):
        """A flag, and no count."""
        if self.active:
            self.active.is_paused = True
        try:
            yield
        finally:
            if self.active:
                self.active.is_paused = False

    def malloc_graph_enabled(self, device):
        return True

    def cleanup_malloc_graph(self):
        self.MALLOC_GRAPHS.pop(threading.get_ident(), None)

    @torch.compiler.disable
    def begin(self):
        if prefetch.malloc_graph_enabled(None):
            recording = self.MALLOC_GRAPHS.setdefault(threading.get_ident(), Recording())
            if recording.is_spoilt:
                raise RuntimeError("aimdo memory compile error")
            recording._comfy_active = recording.is_open = True
            self.begun += 1

    @torch.compiler.disable
    def end(self):
        if recording := self.active:
            recording._comfy_active = recording.is_open = False
            if recording.is_spoilt:
                raise RuntimeError("aimdo memory compile error")


@pytest.fixture
def recorder(wan, monkeypatch):
    recorder, cls = Recorder(), type(wan.model.model.diffusion_model)
    for name in ("MALLOC_GRAPHS", "pause_malloc_graph", "malloc_graph_enabled", "cleanup_malloc_graph"):
        monkeypatch.setattr(prefetch, name, getattr(recorder, name), raising=False)
    forward = cls.forward_orig

    def recorded(*args, **kwargs):
        recorder.begin()
        out = forward(*args, **kwargs)
        recorder.end()
        return out

    monkeypatch.setattr(cls, "forward_orig", recorded)
    return recorder


def test_compiling_is_not_recorded_even_after_a_pause_of_kitchens_inside_ours(wan, recorder, plant, graphs):
    seen = []

    def compile_graph(graph):
        with prefetch.pause_malloc_graph():
            pass
        seen.append(("compiling", recorder.is_recording))
        return graph.forward

    graphs.backend = compile_graph
    plant(Planted(fault=lambda out, call, number: seen.append(recorder.is_recording) or out))
    assert ran_compiled(wan.sample(compiled(patched(wan.model, "planted"))))
    assert seen == [("compiling", False)] + [True] * 12


def test_no_recording_begins_inside_one_off_work(wan, recorder):
    with recorder_known():
        with one_off():
            recorder.begin()
            assert not recorder.is_recording
        recorder.begin()
    assert recorder.is_recording and prefetch.malloc_graph_enabled == recorder.malloc_graph_enabled


def test_a_failed_allocation_of_ours_does_not_cost_the_render(wan, recorder, plant):
    def short_of_memory(out, call, number):
        if number == 7:
            recorder.active.is_spoilt = True
            raise torch.OutOfMemoryError("CUDA out of memory")
        return out

    plant(Planted(fault=short_of_memory))
    sampled = wan.sample(patched(wan.model, "planted"), steps=3)
    assert sampled.attention["repeated_model_calls"] == 1
    wan.assert_matches_stock(sampled, 1e-4, steps=3)


def test_what_attention_keeps_past_its_block_is_not_recorded(wan, recorder, plant, monkeypatch):
    """Freeing a recorded tensor in another block's scope is fatal."""
    made, outliving, attention = [], [], hook.op.attention

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            is_new = isinstance(result, torch.Tensor) and not (function.is_view or function._schema.is_mutable)
            if recorder.is_recording and is_new:
                made.append(weakref.ref(result.untyped_storage()))
            return result

    def watched(*args):
        made.clear()
        with Watch():
            out, lse = attention(*args)
        outliving.append(sum(each() is not None and each() is not out.untyped_storage() for each in made))
        return out, lse

    monkeypatch.setattr(hook.op, "attention", watched)
    plant(Planted())
    sampled = wan.sample(patched(wan.model, "planted"))
    assert sampled.attention["calls"] == {"planted": 12} and sampled.attention["checked_rows"]
    assert made and outliving == [0] * 12
