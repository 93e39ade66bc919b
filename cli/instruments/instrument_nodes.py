"""Nodes that make random models and inputs, time the steps, and hand the reports back to the client."""

import itertools
import logging
import time
from collections.abc import Iterable
from typing import Any

import comfy.ldm.modules.attention
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from comfy_api.latest import ComfyExtension, io

from ...attention.request import Request
from ...nodes.host.attention_part import AttentionSettings
from ...nodes.host.hook import OVERRIDE, Attention
from ...nodes.host.scope import patched
from . import random_models

_readings: dict[str, Any] = {}


class _ReportCollector(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _readings.update(getattr(record, "sagepatch", {}))


class RandomModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("SagePatchRandomModel", inputs=[io.String.Input("name")], outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, name: str) -> io.NodeOutput:
        return io.NodeOutput(random_models.load(random_models.ARCHITECTURES[name]))


class RandomInputs(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        outputs = [io.Conditioning.Output(), io.Latent.Output()]
        return io.Schema("SagePatchRandomInputs", inputs=[io.String.Input("name")], outputs=outputs)

    @classmethod
    def execute(cls, name: str) -> io.NodeOutput:
        return io.NodeOutput(*random_models.random_inputs(random_models.ARCHITECTURES[name]))


def zeroed_attention(attention: Attention, *args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.zeros_like(attention(*args, **kwargs))


def _host_sage(_: Attention, *args: Any, **kwargs: Any) -> torch.Tensor:
    return comfy.ldm.modules.attention.attention_sage(*args, **kwargs)


class TrialAttention(io.ComfyNode):
    """Attention that only a measurement wants."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Model.Input("model"), io.Combo.Input("kind", options=["zeroed", "host_sage", "unchecked"])]
        return io.Schema("SagePatchTrialAttention", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model: ModelPatcher, kind: str) -> io.NodeOutput:
        if kind == "unchecked":
            return io.NodeOutput(patched(model, attention=AttentionSettings(Request(), checks=False)))
        model = model.clone()
        model.model_options["transformer_options"][OVERRIDE] = zeroed_attention if kind == "zeroed" else _host_sage
        return io.NodeOutput(model)


class KeepParts(io.ComfyNode):
    """Keeps our nodes at work even where they gain nothing, as on a small model. Their output is still compared."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("SagePatchKeepParts", inputs=[io.Model.Input("model")], outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model: ModelPatcher) -> io.NodeOutput:
        return io.NodeOutput(patched(model, timed=False))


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
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("SagePatchReadings", inputs=[io.Latent.Input("samples")], is_output_node=True)

    @classmethod
    def execute(cls, samples: Any) -> io.NodeOutput:
        return io.NodeOutput(ui={"readings": [dict(_readings)]})


class Instruments(ComfyExtension):
    async def on_load(self) -> None:
        logging.getLogger("sagepatch").addHandler(_ReportCollector())

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [RandomModel, RandomInputs, TrialAttention, KeepParts, PagedWeights, Stopwatch, Readings]
