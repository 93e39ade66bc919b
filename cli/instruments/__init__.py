"""A node pack that only the servers of the demo, the benchmark and the tests load. ComfyUI loads it after SagePatch."""

import importlib
from typing import Any


def comfy_entrypoint() -> Any:
    return importlib.import_module("sagepatch.cli.instruments.instrument_nodes").Instruments()
