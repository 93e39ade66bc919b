"""The Sage Attention Patch (Raylight) node."""

from typing import Any

from comfy_api.latest import io

from ..attention.backends import BACKENDS
from ..attention.precision import Precision
from ..attention.request import Request
from .host.packs import raylight

DISABLED = "disabled"
RayActors = io.Custom("RAY_ACTORS")


class SagePatchRaylight(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SagePatchRaylight",
            display_name="Sage Attention Patch (Raylight)",
            category="SagePatch",
            description="Gives each of Raylight's GPUs the fastest attention kernel, and checks its results.",
            is_experimental=True,
            not_idempotent=True,
            inputs=[
                RayActors.Input("ray_actors", tooltip="Raylight's workers, with their model loaded."),
                io.Combo.Input(
                    "backend",
                    options=["auto", *BACKENDS, DISABLED],
                    default="auto",
                    tooltip="auto times the kernels once on each GPU and uses the fastest. disabled takes the patch "
                    "out of the workers, which bypassing this node does not. "
                    "A backend ending in _hub downloads and runs code from Hugging Face.",
                ),
                io.Combo.Input(
                    "precision",
                    options=list(Precision.__members__),
                    default="balanced",
                    tooltip="How far one attention result may be from exact: high 2%, balanced 5% "
                    "(as SageAttention 2), fast 20%. A layer that is further off is redone with a safer kernel.",
                ),
            ],
            outputs=[RayActors.Output(display_name="ray_actors", tooltip="Connect it to Raylight's sampler.")],
        )

    @classmethod
    def fingerprint_inputs(cls, backend: str | None = None, precision: str | None = None, **_: Any) -> int:
        return raylight.edits((backend, precision))

    @classmethod
    def execute(cls, ray_actors: Any, backend: str = "auto", precision: str = "balanced") -> io.NodeOutput:
        raylight.patch_workers(ray_actors, None if backend == DISABLED else Request(backend, precision))
        return io.NodeOutput(ray_actors)
