"""The Compile Model node."""

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..compile_patches import warm_up
from ..compile_patches.config import MODES
from ..compile_patches.graphs import CompileOptions
from .host.compile_part import ACCUMULATION_CHOICES, SCOPES, SHAPES, checked_settings
from .host.packs import kjnodes
from .host.scope import patched


class SagePatchCompile(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SagePatchCompile",
            display_name="Compile Model",
            category="SagePatch",
            description="Compiles the model block by block with safe settings. The first step takes longer, once.",
            search_aliases=["torch compile", "torch.compile", "inductor"],
            not_idempotent=True,  # The patch reports to this node, so the cache must not hand it to another.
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
                    tooltip="blocks compiles each kind of block once. model compiles everything, and takes minutes, "
                    "often again for each resolution.",
                    extra_dict=kjnodes.for_the_editor("scope"),
                ),
                io.Combo.Input(
                    "shapes",
                    options=list(SHAPES),
                    default="auto",
                    optional=True,
                    advanced=True,
                    tooltip="auto compiles for your first size, and for any size once it changes. "
                    "static compiles for each size anew. dynamic compiles for any size from the start.",
                    extra_dict=kjnodes.for_the_editor("shapes"),
                ),
                io.Combo.Input(
                    "mode",
                    options=list(MODES),
                    default="default",
                    optional=True,
                    advanced=True,
                    tooltip="max-autotune-no-cudagraphs searches much longer for slightly faster kernels.",
                    extra_dict=kjnodes.for_the_editor("mode"),
                ),
                io.Boolean.Input(
                    "fullgraph",
                    default=False,
                    optional=True,
                    advanced=True,
                    tooltip="Leave a block uncompiled, and say so, unless it compiles in one piece.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, which compiles in the sampler's first step.")],
        )

    @classmethod
    def validate_inputs(
        cls, scope: str | bool | None = None, shapes: str | bool | None = None, mode: str | None = None
    ) -> bool | str:
        refusal = kjnodes.refusal("scope", scope, SCOPES) or kjnodes.refusal("shapes", shapes, SHAPES)
        if refusal := refusal or kjnodes.refusal("mode", mode, tuple(MODES)):
            return refusal
        warm_up.begin()  # Here the prompt is only being queued, and its loaders have yet to run.
        return True

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        fp16_accumulation: str = "auto",
        scope: str | bool = "blocks",
        shapes: str | bool = "auto",
        mode: str = "default",
        fullgraph: bool = False,
    ) -> io.NodeOutput:
        options = CompileOptions(**kjnodes.translated(scope=scope, shapes=shapes, mode=mode), fullgraph=fullgraph)
        return io.NodeOutput(patched(model, compile=checked_settings(options, fp16_accumulation)))
