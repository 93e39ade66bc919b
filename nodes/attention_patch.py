"""The Sage Attention Patch node."""

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..attention.backends import BACKENDS
from ..attention.precision import Precision
from ..attention.request import LAYOUTS, PERMUTE_FIXES, Request
from .host.attention_part import checked_settings
from .host.packs import kjnodes
from .host.scope import patched


class SagePatchAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SagePatchAttention",
            display_name="Sage Attention Patch",
            category="SagePatch",
            description="Speeds up attention with the fastest kernel on your GPU, and checks its results.",
            search_aliases=["sage", "flash", "flash attention", "triton", "faster", "speed up"],
            not_idempotent=True,  # The patch reports to this node, so the cache must not hand it to another.
            inputs=[
                io.Model.Input("model", tooltip="The model to speed up. Other models are not affected."),
                io.Combo.Input(
                    "backend",
                    options=["auto", *BACKENDS],
                    default="auto",
                    tooltip="auto times the kernels once on your GPU and uses the fastest. "
                    "A backend ending in _hub downloads and runs code from Hugging Face.",
                    extra_dict=kjnodes.for_the_editor("backend"),
                ),
                io.Combo.Input(
                    "precision",
                    options=list(Precision.__members__),
                    default="balanced",
                    tooltip="How far one attention result may be from exact: high 2%, balanced 5% "
                    "(as SageAttention 2), fast 20%. fast also skips what matters least in a long video, "
                    "which can change the picture. "
                    "A layer that is further off is redone with a safer kernel.",
                ),
                io.Combo.Input(
                    "layout",
                    options=["auto", *LAYOUTS],
                    default="auto",
                    optional=True,
                    advanced=True,
                    tooltip="The order of axes in which a kernel gets its tensors. It does not change the picture.",
                ),
                io.Combo.Input(
                    "permute_fix",
                    options=list(PERMUTE_FIXES),
                    default="auto",
                    optional=True,
                    advanced=True,
                    tooltip="always copies the tensors into that layout first; auto copies only what a kernel could "
                    "not read safely. It does not change the picture.",
                ),
                io.Float.Input(
                    "start_percent",
                    default=0.0,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    optional=True,
                    advanced=True,
                    tooltip="Steps before this point of the noise range use exact attention, as in Apply ControlNet.",
                ),
                io.Float.Input(
                    "end_percent",
                    default=1.0,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    optional=True,
                    advanced=True,
                    tooltip="Steps after this point of the noise range use exact attention.",
                ),
                io.String.Input(
                    "exact_blocks",
                    default="",
                    optional=True,
                    advanced=True,
                    tooltip="Blocks that always use exact attention, counted from 0. For example: 0, 1, 38-39",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model with fast attention. Connect it to the sampler.")],
        )

    @classmethod
    def validate_inputs(cls, backend: str | None = None) -> bool | str:
        return kjnodes.refusal("backend", backend, ("auto", *BACKENDS)) or True

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        backend: str = "auto",
        precision: str = "balanced",
        layout: str = "auto",
        permute_fix: str = "auto",
        start_percent: float = 0.0,
        end_percent: float = 1.0,
        exact_blocks: str = "",
    ) -> io.NodeOutput:
        if backend == kjnodes.DISABLED:
            return io.NodeOutput(model)
        request = Request(**kjnodes.translated(backend=backend, precision=precision))
        request = request._replace(layout=layout, permute_fix=permute_fix)
        settings = checked_settings(model, request, start_percent, end_percent, exact_blocks)
        return io.NodeOutput(patched(model, attention=settings))
