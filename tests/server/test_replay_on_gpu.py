"""Real CUDA graphs, under ComfyUI's default allocator with dynamic VRAM, and under torch's own without."""

import pytest
import torch

from sagepatch.cli.errors import CommandError
from sagepatch.cli.harness.server import Server
from sagepatch.cli.harness.workflows import (
    attention_node,
    compile_node,
    keep_node,
    sampling_workflow,
    trial_attention_node,
)

pytestmark = pytest.mark.gpu
STEPS = 8
FLAGS = {"default": (), "torchs allocator": ("--disable-cuda-malloc", "--highvram")}

PLANTS = """
import ctypes
import comfy.model_management
import torch
from aiohttp import web
from comfy.patcher_extension import WrappersMP
from sagepatch.attention.backends import BACKENDS
from server import PromptServer

kernel, kept = BACKENDS["triton_int8"], []

def cancel(out):
    raise comfy.model_management.InterruptProcessingException

def keep_and_wait(out):
    kept.append(out.clone())
    out.sum().item()

IN_CAPTURE = {
    "wait": keep_and_wait, "cancel": cancel, "synchronize": lambda out: torch.cuda.synchronize(),
    "other bits": lambda out: out.mul_(1.01),
    "copy": lambda out: torch.ones(4).to(out.device, non_blocking=True),
}

class Plant:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"model": ("MODEL",), "what": ("STRING",)}})
    RETURN_TYPES, FUNCTION = ("MODEL",), "apply"

    def apply(self, model, what):
        def sample(executor, guider, sigmas, extra, callback, *rest):
            factor = torch.ones((), device=sigmas.device)

            def run(operands, call, variant):
                out, lse = type(kernel).run(kernel, operands, call, variant)
                if what in IN_CAPTURE and torch.cuda.is_current_stream_capturing():
                    IN_CAPTURE[what](out)
                return out.mul_(factor), lse

            def after_step(step, *more):
                if step == 4 and what == "nan":
                    factor.fill_(torch.nan)
                if step == 3 and what == "evict":
                    for pages in guider.model_patcher.model.dynamic_vbars.values():
                        pages.free_memory(2**40)
                        pages.prioritize()
                callback(step, *more)

            kernel.run, kernel.sets_alarm = run, what != "nan"
            try:
                return executor(guider, sigmas, extra, after_step, *rest)
            finally:
                del kernel.run, kernel.sets_alarm, kept[:]

        model = model.clone()
        model.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, "plant", sample)
        return (model,)

@PromptServer.instance.routes.get("/graph_bytes")
async def graph_bytes(request):
    held, reserved_now = ctypes.c_uint64(), 2
    assert ctypes.CDLL("libcuda.so.1").cuDeviceGetGraphMemAttribute(0, reserved_now, ctypes.byref(held)) == 0
    return web.json_response(held.value)

NODE_CLASS_MAPPINGS = {"Plant": Plant}
"""


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in FLAGS])
def server(request, tmp_path_factory):
    server = Server(folder := tmp_path_factory.mktemp("server"), FLAGS[request.param])
    (folder / "plants").mkdir()
    (folder / "plants" / "__init__.py").write_text(PLANTS)
    server.add_pack(folder / "plants")
    with server:
        yield server


def sample(server, replayed=True, what=None, model="small-flux", backend="triton_int8", steps=STEPS, **sampler):
    patches = [attention_node(backend=backend), compile_node(), keep_node(replayed)]
    patches += [("Plant", {"what": what})] if what else []
    outcome = server.run(sampling_workflow(model, patches, steps=steps, **sampler))
    print(outcome.log)
    return outcome


@pytest.mark.parametrize(
    ("model", "backend", "cfg"),
    [("small-flux", "triton_int8", 1), ("small-flux", "triton_fp8", 4), ("small-sd", "auto", 4)],
)
def test_replay_changes_no_bit_and_gives_its_memory_back(server, model, backend, cfg):
    options = {"model": model, "backend": backend, "cfg": cfg, "steps": 24}
    plain, first, second = (sample(server, replayed, **options) for replayed in (False, True, True))
    assert torch.equal(first.latent, plain.latent) and torch.equal(second.latent, plain.latent)
    assert first.compile["replayed_calls"] >= 20 and second.compile["replayed_calls"] >= 22
    assert second.compile["compiled_calls"] == plain.compile["compiled_calls"] > 0
    assert second.attention["calls"] == plain.attention["calls"]
    assert second.attention["checked_calls"] >= plain.attention["checked_calls"] * 0.8
    assert server.request("/graph_bytes") == 0
    zeroed = server.run(sampling_workflow(model, [trial_attention_node("zeroed")], steps=24, cfg=cfg))
    assert zeroed.error_against(plain) > 0.03


@pytest.mark.parametrize(
    ("what", "why"),
    [
        ("wait", "waits for the GPU"),
        ("synchronize", "waits for the GPU"),
        ("copy", "copies from the CPU"),
        ("other bits", "bits"),
    ],
)
def test_a_capture_that_fails_costs_only_the_replay(server, what, why):
    sample(server)
    plain, failed = sample(server, False, steps=STEPS + 1), sample(server, what=what, steps=STEPS + 1)
    assert torch.equal(failed.latent, plain.latent) and why in failed.compile["not_replayed"]
    assert failed.compile["repeated_model_calls"] == 0 and not failed.attention["redone"]
    assert sample(server, sampler_name="euler_ancestral").compile["replayed_calls"] > 0


def test_cancel_during_a_capture(server):
    before = sample(server)
    with pytest.raises(CommandError):
        sample(server, what="cancel")
    assert torch.equal(sample(server).latent, before.latent) and server.request("/graph_bytes") == 0


def test_nan_from_a_replayed_kernel_is_mended_where_it_stands(server):
    sound, spoilt = sample(server), sample(server, what="nan")
    assert spoilt.error_against(sound) < 0.015 and spoilt.compile["repeated_model_calls"] == 0
    assert spoilt.attention["redone"][0]["fault"] == "gave NaN or infinity" and spoilt.compile["replayed_calls"] >= 5


def test_weights_that_are_evicted_in_mid_run(server):
    sound = sample(server, steps=12)
    if not sound.paged_bytes:
        pytest.skip("needs dynamic VRAM")
    evicted = sample(server, what="evict", steps=12)
    assert torch.equal(evicted.latent, sound.latent)
    assert 5 < evicted.compile["replayed_calls"] < sound.compile["replayed_calls"]
