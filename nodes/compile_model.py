"""The Compile Model node."""

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..compile_patches.config import MODES, mode_refusal
from ..compile_patches.graphs import CompileOptions
from .host.compile_scope import ACCUMULATION_CHOICES, SCOPES, SHAPES, patch_compile


class SagePatchCompile(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SagePatchCompile",
            display_name="Compile Model",
            category="SagePatch",
            description="Compiles the model block by block with safe settings. The first step takes longer, once.",
            inputs=[
                io.Model.Input("model", tooltip="The model to compile. Other models are not affected."),
                io.Combo.Input(
                    "fp16_accumulation",
                    options=list(ACCUMULATION_CHOICES),
                    default="auto",
                    tooltip="What to do when --fast or another node has turned on fp16 accumulation. auto keeps the "
                    "speed unless a check fails; disable turns it off for this model; warn only tells you.",
                ),
                io.Combo.Input(
                    "scope",
                    options=list(SCOPES),
                    default="blocks",
                    optional=True,
                    advanced=True,
                    tooltip="blocks compiles each kind of block once. model compiles everything, and takes minutes.",
                ),
                io.Combo.Input(
                    "shapes",
                    options=list(SHAPES),
                    default="auto",
                    optional=True,
                    advanced=True,
                    tooltip="auto compiles for your first size, and for any size once it changes. "
                    "static compiles for each size anew. dynamic compiles for any size from the start.",
                ),
                io.Combo.Input(
                    "mode",
                    options=list(MODES),
                    default="default",
                    optional=True,
                    advanced=True,
                    tooltip="max-autotune-no-cudagraphs searches much longer for slightly faster kernels.",
                ),
                io.Boolean.Input(
                    "fullgraph",
                    default=False,
                    optional=True,
                    advanced=True,
                    tooltip="Leave a block uncompiled, and say so, unless it compiles in one piece.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def validate_inputs(cls, mode: str | None = None) -> bool | str:
        """Gives the reason for refusing torch's other modes. A linked input has no value yet."""
        return mode is None or mode_refusal(mode) or True

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        fp16_accumulation: str = "auto",
        scope: str = "blocks",
        shapes: str = "auto",
        mode: str = "default",
        fullgraph: bool = False,
    ) -> io.NodeOutput:
        return io.NodeOutput(patch_compile(model, CompileOptions(scope, shapes, mode, fullgraph), fp16_accumulation))
