"""Compare Speed and Quality, in the form of KSampler and in that of SamplerCustomAdvanced."""

from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.samplers import KSampler
from comfy.sd import VAE
from comfy_api.latest import io, ui

from .host.comparison import Comparison, compare
from .host.timed_sampling import AsKSampler, WithGuider


class SagePatchCompare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SagePatchCompare",
            display_name="Compare Speed and Quality",
            category="SagePatch",
            description="Samples two models with one seed, and shows how they differ in speed, memory and result.",
            is_output_node=True,
            inputs=[
                io.Model.Input("model_a", tooltip="The reference: usually the model straight from its loader."),
                io.Model.Input("model_b", tooltip="The model to judge: usually the same one after the patches."),
                io.Conditioning.Input("positive", tooltip="What the picture should show, as for KSampler."),
                io.Conditioning.Input("negative", tooltip="What the picture should not show, as for KSampler."),
                io.Latent.Input("latent_image", tooltip="Use the size that you work at: speed depends on it."),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=2**64 - 1,
                    control_after_generate=True,
                    tooltip="Both models start from the noise of this seed.",
                ),
                io.Int.Input(
                    "steps", default=20, min=1, max=10000, tooltip="Steps for each model. More give a surer timing."
                ),
                io.Float.Input(
                    "cfg",
                    default=8.0,
                    min=0.0,
                    max=100.0,
                    step=0.1,
                    round=0.01,
                    tooltip="How closely to follow the prompt. Use the value from your KSampler; Flux wants 1.",
                ),
                io.Combo.Input("sampler_name", options=KSampler.SAMPLERS, tooltip="The sampler for both models."),
                io.Combo.Input("scheduler", options=KSampler.SCHEDULERS, tooltip="The schedule for both models."),
                io.Float.Input(
                    "denoise",
                    default=1.0,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    tooltip="1 starts from pure noise. Less keeps part of latent_image.",
                ),
                io.Vae.Input("vae", optional=True, tooltip="Connect it to see both pictures and their difference."),
            ],
            outputs=[
                io.Latent.Output("latent_a", display_name="latent_a", tooltip="What KSampler gives with model_a."),
                io.Latent.Output("latent_b", display_name="latent_b", tooltip="What KSampler gives with model_b."),
                io.String.Output("report", display_name="report", tooltip="The text that this node shows."),
            ],
        )

    @classmethod
    def execute(
        cls, model_a: ModelPatcher, model_b: ModelPatcher, vae: VAE | None = None, **sampling: Any
    ) -> io.NodeOutput:
        return _output(cls, compare(AsKSampler(model_a, **sampling), AsKSampler(model_b, **sampling), vae))


class SagePatchCompareGuiders(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SagePatchCompareGuiders",
            display_name="Compare Speed and Quality (Guiders)",
            category="SagePatch",
            description="Compares two models in the place of SamplerCustomAdvanced.",
            is_output_node=True,
            inputs=[
                io.Noise.Input("noise", tooltip="Both guiders start from this noise."),
                io.Guider.Input("guider_a", tooltip="The reference: usually with the model straight from its loader."),
                io.Guider.Input("guider_b", tooltip="The one to judge: usually with that model after the patches."),
                io.Sampler.Input("sampler", tooltip="The sampler for both."),
                io.Sigmas.Input("sigmas", tooltip="The schedule for both. More steps give a surer timing."),
                io.Latent.Input("latent_image", tooltip="Use the size that you work at: speed depends on it."),
                io.Vae.Input("vae", optional=True, tooltip="Connect the video's VAE to see both results."),
            ],
            outputs=[
                io.Latent.Output("latent_a", display_name="latent_a", tooltip="The result with guider_a."),
                io.Latent.Output("latent_b", display_name="latent_b", tooltip="The result with guider_b."),
                io.String.Output("report", display_name="report", tooltip="The text that this node shows."),
            ],
        )

    @classmethod
    def execute(cls, guider_a: Any, guider_b: Any, vae: VAE | None = None, **sampling: Any) -> io.NodeOutput:
        return _output(cls, compare(WithGuider(guider_a, **sampling), WithGuider(guider_b, **sampling), vae))


def _output(node: type[io.ComfyNode], result: Comparison) -> io.NodeOutput:
    """The editor would go on showing `images` after a run that has none, so the status shows the pictures."""
    strips = [] if result.pictures is None else ui.PreviewImage(result.pictures, cls=node).values
    return io.NodeOutput(
        result.latent_a, result.latent_b, result.text, ui={"sagepatch_strips": strips, "text": [result.text]}
    )
