"""What ComfyUI loads."""

from comfy_api.latest import ComfyExtension, io

from .attention_patch import SagePatchAttention
from .compare import SagePatchCompare
from .compile_model import SagePatchCompile
from .fp16_guard import SagePatchFP16Guard
from .host.editor import connection
from .host.flag import launch_flag
from .host.packs import raylight
from .raylight_patch import SagePatchRaylight


class SagePatchExtension(ComfyExtension):
    async def on_load(self) -> None:
        launch_flag.take_over()
        connection.connect()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        with_raylight = [SagePatchRaylight] if raylight.is_installed() else []
        return [SagePatchAttention, SagePatchCompile, SagePatchFP16Guard, SagePatchCompare, *with_raylight]
