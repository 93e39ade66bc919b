"""The FP16 Accumulation Guard node."""

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..attention.request import check_choice
from .host.guard import ACTIONS
from .host.scope import patched


class SagePatchFP16Guard(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SagePatchFP16Guard",
            display_name="FP16 Accumulation Guard",
            category="SagePatch",
            description="Prevents the noise that --fast can cause together with any compile node.",
            inputs=[
                io.Model.Input("model", tooltip="The model to guard, before or after a compile node."),
                io.Combo.Input(
                    "action",
                    options=list(ACTIONS),
                    default="disable",
                    tooltip="What to do when fp16 accumulation is on: turn it off while this model runs, only warn, "
                    "or stop with an error. Compiled models round like uncompiled ones in every case.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The guarded model.")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, action: str = "disable") -> io.NodeOutput:
        check_choice("action", action, ACTIONS)
        return io.NodeOutput(patched(model, guard=action))
