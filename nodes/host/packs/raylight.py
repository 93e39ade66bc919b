"""Reaches Raylight's workers from ComfyUI's process. Raylight has no public API, so its private one is used here."""

import importlib
import importlib.util
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....attention.engines.versions import EngineError
from ....attention.request import Request
from ....runtime.errors import BackendUnavailableError, BadInputError
from ..editor import notices

TESTED = "1.5.1"
ENTRY = Path(__file__).resolve().parents[3] / "__init__.py"
_edits: dict[str | None, tuple[object, int]] = {}
_last_to_patch: list[str | None] = []  # One node, once any has.


def is_installed() -> bool:
    """Also when ComfyUI has yet to load it, which is what puts it on the path."""
    import folder_paths

    folders = map(Path, folder_paths.get_folder_paths("custom_nodes"))
    packs = (file.parents[2] for folder in folders for file in folder.glob("*/src/raylight/__init__.py"))
    return any(pack.suffix != ".disabled" for pack in packs) or importlib.util.find_spec("raylight") is not None


def edits(settings: object) -> int:
    """How often this node's settings have changed, or another node has replaced them.

    The patch lives in the workers, so going back to earlier settings must not be answered from ComfyUI's cache.
    """
    node = notices.executing_node()
    last, count = _edits.get(node, (settings, 0))
    _edits[node] = settings, count + (settings != last or any(other != node for other in _last_to_patch))
    return _edits[node][1]


def patch_workers(ray_actors: Any, request: Request | None) -> None:
    """Without a request it takes the patch out."""
    workers = ray_actors.get("workers") if isinstance(ray_actors, dict) else None
    if not workers or not all(hasattr(workers[0], name) for name in ("model_function_runner", "get_parallel_dict")):
        raise _unknown_raylight("its workers cannot be sent a patch")
    import ray

    layout = ray.get(workers[0].get_parallel_dict.remote())
    if "is_xdit" not in layout or (layout["is_xdit"] and "attention" not in layout):
        raise _unknown_raylight("its workers do not say which attention they use")
    _last_to_patch[:] = [notices.executing_node()]
    arguments = (str(ENTRY), None if request is None else tuple(request), layout["is_xdit"] and layout["attention"])
    try:
        ray.get([worker.model_function_runner.remote(_portable_patch(), *arguments) for worker in workers])
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, BadInputError | BackendUnavailableError | EngineError):
            raise error.cause from error  # Ray would bury the message under the worker's traceback.
        raise


def _unknown_raylight(cause: str) -> EngineError:
    return EngineError(
        f"SagePatch cannot work with this Raylight: {cause}. Update SagePatch, or use Raylight {TESTED}."
    )


def _portable_patch() -> Callable[..., Any]:
    """Workers load no custom nodes. Ray sends a nested function whole, where it would send only another's name."""

    def patch(model: Any, entry: str, request: tuple[str, ...] | None, xfuser_kernel: str | bool) -> Any:
        if Path(entry).is_file():
            runpy.run_path(entry)["_import"]("attention")
        elif importlib.util.find_spec("sagepatch") is None:
            raise ModuleNotFoundError("This Ray worker's machine has no SagePatch. Install its wheel there with pip.")
        return importlib.import_module("sagepatch.nodes.host.packs.raylight_worker").patch(
            model, request, xfuser_kernel
        )

    return patch
