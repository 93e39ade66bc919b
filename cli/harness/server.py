"""Starts a real ComfyUI server on loopback, in a folder of its own, and queues workflows on it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ..comfyui import PACK, find_comfyui
from ..errors import CommandError

Workflow = dict[str, dict[str, Any]]
Environment = Mapping[str, str | None]  # Changes to this process's variables. None removes one.
START_SECONDS, QUIET_SECONDS = 300, 5
FINISHED = "Prompt executed in"
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Outcome:
    latent: torch.Tensor
    step_ms: list[float]
    peak_bytes: int
    attention: dict[str, Any]  # The two reports; empty without the node.
    compile: dict[str, Any]
    log: str
    paged_bytes: int = 0  # Weights that dynamic VRAM holds on the card at the end. Torch's peak leaves them out.

    def error_against(self, other: "Outcome") -> float:
        return float((self.latent - other.latent).norm() / other.latent.norm())


class Server:
    """A context manager. `folder` stands in for ComfyUI's own, so a user's models, nodes and outputs are untouched."""

    def __init__(
        self,
        folder: Path,
        flags: Sequence[str] = (),
        environment: Environment | None = None,
        pack_name: str = "SagePatch",
    ) -> None:
        self.folder, self._flags = folder, list(flags)
        variables = {**os.environ, **(environment or {})}
        self._environment = {name: value for name, value in variables.items() if value is not None}
        self._log = folder / "server.log"
        _link(PACK, folder / "custom_nodes" / pack_name)
        self.add_pack(PACK / "cli" / "instruments")

    def add_pack(self, source: Path) -> None:
        """It loads after SagePatch, and so may import it. Within one folder ComfyUI's order is the file system's."""
        _link(source, self.folder / "later_nodes" / source.name)

    def __enter__(self) -> "Server":
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        flags = [*self._flags, "--listen", "127.0.0.1", "--port", str(port), "--base-directory", str(self.folder)]
        flags += ["--disable-api-nodes", "--disable-auto-launch", "--database-url", "sqlite:///:memory:"]
        paths = self.folder / "later_nodes.yaml"
        paths.write_text("sagepatch:\n  custom_nodes: later_nodes\n", encoding="utf-8")
        flags += ["--extra-model-paths-config", str(paths)]
        if "--front-end-root" not in flags:
            flags += ["--front-end-root", str(self.folder)]
        with self._log.open("wb") as log:
            command = [sys.executable, "-u", str(find_comfyui() / "main.py"), *flags]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env=self._environment, cwd=self.folder)
        try:
            self._wait_until_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def log(self) -> str:
        return self._log.read_text(encoding="utf-8", errors="replace")

    def request(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        try:
            with _direct.open(self.url + path, data) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise CommandError(f"ComfyUI refused {path}: {error.read().decode()}") from error
        except OSError as error:
            raise CommandError(f"ComfyUI has stopped. Its log ends:\n{self.log()[-2000:]}") from error

    def outputs_of(self, workflow: Workflow) -> dict[str, Any]:
        """Runs any workflow to its end. What its output nodes show, by node."""
        finished = self.log().count(FINISHED)
        prompt = self.request("/prompt", {"prompt": workflow})["prompt_id"]
        while prompt not in (history := self.request(f"/history/{prompt}")):
            # Each request holds up the sampling thread for milliseconds, so the log is watched in between.
            deadline = time.monotonic() + QUIET_SECONDS
            time.sleep(0.05)
            while self.log().count(FINISHED) == finished and time.monotonic() < deadline:
                time.sleep(0.05)
        for event, details in history[prompt]["status"]["messages"]:
            if event == "execution_error":
                raise CommandError(f"{details['node_type']} failed: {details['exception_message'].strip()}")
            if event == "execution_interrupted":
                raise CommandError("The workflow was cancelled.")
        return history[prompt]["outputs"]

    def saved_latent(self, output: dict[str, Any]) -> torch.Tensor:
        """For the output of a SaveLatent node."""
        saved = output["latents"][0]
        return load_file(self.folder / "output" / saved["subfolder"] / saved["filename"])["latent_tensor"].clone()

    def run(self, workflow: Workflow) -> Outcome:
        """For a workflow made by `sampling_workflow`."""
        log_start = len(self.log())
        outputs = self.outputs_of(workflow)
        latent = self.saved_latent(outputs["save"])
        return Outcome(latent, **outputs["readings"]["readings"][0], log=self.log()[log_start:])

    def _wait_until_up(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                _direct.open(self.url + "/queue").close()
                return
            except OSError:
                time.sleep(0.2)
        raise CommandError(
            "ComfyUI did not start. Run this with ComfyUI's own Python, or through cli/bootstrap.py.\n"
            + self.log()[-2000:]
        )


def device_flags() -> list[str]:
    """On the CPU the host's default attention asks for free memory in each call, which cannot be compiled."""
    return [] if torch.cuda.is_available() else ["--cpu", "--use-pytorch-cross-attention"]


def _link(source: Path, target: Path) -> None:
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.symlink_to(source, target_is_directory=True)
    except OSError:  # Windows allows links only to administrators and in developer mode.
        shutil.copytree(source, target, ignore=shutil.ignore_patterns(".*", "__pycache__"))
