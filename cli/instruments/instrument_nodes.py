"""Nodes that make models and inputs, time the steps, and hand the reports back to the client."""

import itertools
import logging
import time
from collections.abc import Iterable
from typing import Any

import comfy.latent_formats
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from comfy_api.latest import ComfyExtension, io

from ...attention.request import Request
from ...nodes.host.attention_part import AttentionSettings
from ...nodes.host.chosen_attention import OVERRIDE
from ...nodes.host.scope import patched
from ..demo import model as demo_model
from . import random_models
from .architectures import ARCHITECTURES
from .overrides import OVERRIDES

SETTINGS = {
    "unchecked": AttentionSettings(Request(), checks=False),
    # Random weights give diffuse attention, which would stay dense. Forced, it would fail every check.
    "forced_sparse": AttentionSettings(Request("triton_sparse", "fast"), checks=False, forced_share=0.2),
}
_readings: dict[str, Any] = {}


class _ReportCollector(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _readings.update(getattr(record, "sagepatch", {}))


class RandomModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.String.Input("name"), io.Float.Input("depth", optional=True)]
        return io.Schema("SagePatchRandomModel", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, name: str, depth: float = 1.0) -> io.NodeOutput:
        architecture = ARCHITECTURES[name]
        return io.NodeOutput(random_models.load(architecture if depth == 1 else architecture.with_depth(depth)))


class RandomInputs(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        outputs = [io.Conditioning.Output(), io.Latent.Output()]
        return io.Schema("SagePatchRandomInputs", inputs=[io.String.Input("name")], outputs=outputs)

    @classmethod
    def execute(cls, name: str) -> io.NodeOutput:
        return io.NodeOutput(*random_models.random_inputs(ARCHITECTURES[name]))


class DemoInputs(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        outputs = [io.Conditioning.Output(), io.Latent.Output()]
        return io.Schema("SagePatchDemoInputs", inputs=[io.String.Input("prompt")], outputs=outputs)

    @classmethod
    def execute(cls, prompt: str) -> io.NodeOutput:
        conditioning = [[demo_model.encode_prompt(prompt)[None], {}]]
        return io.NodeOutput(conditioning, {"samples": torch.zeros(1, *demo_model.LATENT)})


class DemoDecode(io.ComfyNode):
    """Gives the picture as a latent, so that it is saved unrounded."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("SagePatchDemoDecode", inputs=[io.Latent.Input("samples")], outputs=[io.Latent.Output()])

    @classmethod
    def execute(cls, samples: Any) -> io.NodeOutput:
        as_the_model_made_it = comfy.latent_formats.Wan21().process_in(samples["samples"])
        return io.NodeOutput({"samples": demo_model.decode(as_the_model_made_it)})


class TrialAttention(io.ComfyNode):
    """Attention that only a measurement wants."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Model.Input("model"), io.Combo.Input("kind", options=[*OVERRIDES, *SETTINGS])]
        return io.Schema("SagePatchTrialAttention", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model: ModelPatcher, kind: str) -> io.NodeOutput:
        if kind in SETTINGS:
            return io.NodeOutput(patched(model, attention=SETTINGS[kind]))
        model = model.clone()
        model.model_options["transformer_options"][OVERRIDE] = OVERRIDES[kind]
        return io.NodeOutput(model)


class KeepParts(io.ComfyNode):
    """Keeps our nodes at work even where they gain nothing, as on a small model. Their output is still compared."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Model.Input("model"), io.Boolean.Input("replayed")]
        return io.Schema("SagePatchKeepParts", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model: ModelPatcher, replayed: bool) -> io.NodeOutput:
        return io.NodeOutput(patched(model, timed=False, replayed=replayed))


def _pagers(guider: Any) -> Iterable[Any]:
    """None without dynamic VRAM."""
    return getattr(guider.model_patcher.model, "dynamic_vbars", {}).values()


class PagedWeights(io.ComfyNode):
    """Keeps the same weights on the card in every run. Only those have a LoRA rounded into them."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Model.Input("model"), io.Float.Input("gigabytes")]
        return io.Schema("SagePatchPagedWeights", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model: ModelPatcher, gigabytes: float) -> io.NodeOutput:
        def limited(executor: WrapperExecutor, guider: Any, *rest: Any) -> Any:
            for pages in _pagers(guider):  # The host lifts this whenever it loads the model.
                pages.set_watermark(int(gigabytes * 2**30))
            return executor(guider, *rest)

        model = model.clone()
        model.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, "paged weights", limited)
        return io.NodeOutput(model)


def _timed_sampling(executor: WrapperExecutor, guider: Any, sigmas: Any, extra: Any, callback: Any, *rest: Any) -> Any:
    """On a GPU it marks the steps with events, since waiting for each would add idle time that users do not have."""
    on_gpu = sigmas.is_cuda
    marks: list[Any] = []

    def mark(*step: Any) -> None:
        marks.append(torch.cuda.Event(enable_timing=True) if on_gpu else time.perf_counter())
        if on_gpu:
            marks[-1].record()
        if step and callback is not None:
            callback(*step)

    _readings.update(attention={}, compile={}, peak_bytes=0, paged_bytes=0)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    mark()
    samples = executor(guider, sigmas, extra, mark, *rest)
    if on_gpu:
        torch.cuda.synchronize()
        _readings["peak_bytes"] = torch.cuda.max_memory_allocated()
        _readings["paged_bytes"] = sum(pages.loaded_size() for pages in _pagers(guider))
    _readings["step_ms"] = [a.elapsed_time(b) if on_gpu else (b - a) * 1000 for a, b in itertools.pairwise(marks)]
    return samples


class Stopwatch(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Model.Input("model"), io.String.Input("token")]
        return io.Schema("SagePatchStopwatch", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model: ModelPatcher, token: str) -> io.NodeOutput:
        model = model.clone()
        model.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, "stopwatch", _timed_sampling)
        return io.NodeOutput(model)


class Readings(io.ComfyNode):
    """Also joins a latent's picture and sound into one tensor, since SaveLatent takes no pair."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs, outputs = [io.Latent.Input("samples")], [io.Latent.Output()]
        return io.Schema("SagePatchReadings", inputs=inputs, outputs=outputs, is_output_node=True)

    @classmethod
    def execute(cls, samples: Any) -> io.NodeOutput:
        latent = samples["samples"]
        joined = comfy.utils.pack_latents(latent.unbind())[0] if latent.is_nested else latent
        return io.NodeOutput({"samples": joined}, ui={"readings": [dict(_readings)]})


class Instruments(ComfyExtension):
    async def on_load(self) -> None:
        logging.getLogger("sagepatch").addHandler(_ReportCollector())

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        inputs: list[type[io.ComfyNode]] = [RandomModel, RandomInputs, DemoInputs]
        return [*inputs, DemoDecode, TrialAttention, KeepParts, PagedWeights, Stopwatch, Readings]
