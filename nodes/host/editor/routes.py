"""What the editor asks the server. Both routes only read, and take no arguments."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
from aiohttp import web

from ....attention.backends import BACKENDS
from ....compile_patches.cache import INDUCTOR_VARIABLE, TRITON_VARIABLE, set_by_user
from ..flag import early_start

PACK = Path(__file__).resolve().parents[3]
DOCTOR_SECONDS = 600


def add_to(routes: web.RouteTableDef) -> None:
    examination: asyncio.Future[dict[str, Any]] | None = None

    @routes.get("/sagepatch/backends")
    async def backends(_: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(_backends))

    @routes.get("/sagepatch/doctor")
    async def doctor(_: web.Request) -> web.Response:
        nonlocal examination
        if examination is None or examination.done():  # Requests that overlap share one process.
            examination = asyncio.ensure_future(asyncio.to_thread(_examine))
        return web.json_response(await asyncio.shield(examination))


def _backends() -> dict[str, Any]:
    """Asking a Hub backend about its library would download it, so only the device is judged."""
    device = comfy.model_management.get_torch_device()
    return {
        name: {"problems": backend.problems(device) if backend.automatic else backend.device_problems(device)}
        for name, backend in BACKENDS.items()
    }


def _examine() -> dict[str, Any]:
    """In a process of its own, which a broken kernel can crash without harm."""
    python = [sys.executable, *(["-s"] if sys.flags.no_user_site else [])]
    environment = {**os.environ, "COMFYUI_DIR": str(Path(folder_paths.__file__).parent)}
    for name in (INDUCTOR_VARIABLE, TRITON_VARIABLE):
        if not set_by_user(name):
            environment.pop(name, None)
    command = [*python, str(PACK / "__init__.py"), "doctor", "--json", "--server-facts", json.dumps(_facts())]
    try:
        ended = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=DOCTOR_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return _failure(f"It ended with {type(error).__name__}.")
    try:
        return json.loads(ended.stdout)  # Its exit status only says whether it found a problem.
    except ValueError:
        return _failure(f"It ended with status {ended.returncode}.")


def _facts() -> dict[str, Any]:
    """Each loaded diffusion model has its class's name, the bytes of its weights, and the room that the card has."""
    management = comfy.model_management
    models = [
        (type(model.model).__name__, model.model_size(), management.maximum_vram_for_weights(model.load_device))
        for model in management.loaded_models()
        if model is not None and hasattr(model.model, "diffusion_model") and model.load_device.type != "cpu"
    ]
    return {"flag_in_effect": early_start.in_effect, "models": models}


def _failure(detail: str) -> dict[str, Any]:
    """Quotes no output, which could hold the user's name."""
    title, cure = "The doctor did not finish", "Run `python __init__.py doctor` in the pack's folder to see why."
    finding = {"level": "problem", "title": title, "detail": detail, "cure": cure}
    return {"text": f"{title}. {detail} {cure}", "findings": [finding]}
