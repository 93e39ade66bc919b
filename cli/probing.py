"""Runs probes in a child process, so that a crash or a hang is an answer, and this process loads no GPU library."""

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from .comfyui import PACK
from .shell import last_lines, python, starting

SECONDS = 300  # For each probe. A first compile on a slow disk, under a virus scanner, takes minutes.
MARK = b"sagepatch-answer "
_START = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_path(sys.argv[1])['_import']('cli.probes').main(sys.argv[2], sys.argv[3:])"
)


@dataclass
class Answer:
    state: str  # "works", "broken", "absent" (not installed), "unsuited" (to this device) or "untried".
    reason: str = ""
    facts: dict[str, Any] = field(default_factory=dict)


def probe(names: Sequence[str], environment: Mapping[str, str] | None = None) -> dict[str, Answer]:
    """One child takes them in turn. When it dies, the probe in hand is to blame, and a new child takes the rest."""
    answers: dict[str, Answer] = {}
    while remaining := [name for name in names if name not in answers]:
        answers.update(zip(remaining, list(_answers_of_one_child(remaining, environment or {})), strict=False))
    return answers


def _answers_of_one_child(names: Sequence[str], environment: Mapping[str, str]) -> Iterator[Answer]:
    with tempfile.TemporaryFile() as chatter, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        with starting(sys.executable):
            child = subprocess.Popen(
                [*python(), "-c", _START, str(PACK / "__init__.py"), scratch, *names],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=chatter,
                env={**os.environ, **environment},
            )
        lines: queue.Queue[bytes] = queue.Queue()
        threading.Thread(target=_forward, args=(child.stdout, lines), daemon=True).start()
        try:
            for _ in names:
                chatter_start = os.fstat(chatter.fileno()).st_size
                line = _next_line(lines)
                if line is None:
                    yield Answer("broken", f"it gave no answer in {SECONDS} seconds")
                    return
                answer = Answer(**json.loads(line)) if line else Answer("broken", _ending(child.wait()))
                if answer.state == "broken":
                    # A GPU fault spoils the process, so the next probe gets a new one.
                    child.kill()
                    child.wait()
                    chatter.seek(chatter_start)
                    answer.facts["output"] = last_lines(chatter.read(), 4)
                yield answer
                if answer.state == "broken":
                    return
        finally:
            child.kill()
            child.wait()


def _next_line(lines: "queue.Queue[bytes]") -> bytes | None:
    for _ in range(SECONDS):  # On Windows, Ctrl+C cannot break into a wait.
        try:
            return lines.get(timeout=1)
        except queue.Empty:
            continue
    return None


def _forward(stream: IO[bytes], lines: "queue.Queue[bytes]") -> None:
    with stream:
        for line in stream:
            if MARK in line:
                lines.put(line.partition(MARK)[2])
    lines.put(b"")


def _ending(status: int) -> str:
    if status < 0:
        return f"it crashed the process ({signal.strsignal(-status)})"
    return f"it ended the process (exit status {f'{status:#x}' if status > 255 else status})"
