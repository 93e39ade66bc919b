"""What ComfyUI loads. Each node and feature loads by itself, so a module that ComfyUI has renamed costs only one."""

import importlib

from comfy_api.latest import ComfyExtension, io

from .host.editor import notices

NODES = {
    "SagePatchAttention": "attention_patch",
    "SagePatchCompile": "compile_model",
    "SagePatchFP16Guard": "fp16_guard",
    "SagePatchCompare": "compare",
    "SagePatchCompareGuiders": "compare",
}


class SagePatchExtension(ComfyExtension):
    async def on_load(self) -> None:
        with notices.optional("taking over --use-sage-attention"):
            from .host.flag import launch_flag

            launch_flag.take_over()
        with notices.optional("the status on the nodes"):
            from .host.editor import connection

            connection.connect()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        nodes = []
        for name, module in NODES.items():
            with notices.optional(f"the node {name}"):
                nodes.append(getattr(importlib.import_module(f"{__package__}.{module}"), name))
        with notices.optional("the node for Raylight"):
            from .host.packs import raylight
            from .raylight_patch import SagePatchRaylight

            nodes += [SagePatchRaylight] * raylight.is_installed()
        return nodes
