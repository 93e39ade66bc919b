"""Everything that the pack tells the user passes through here: to the log, and to the editor if one listens."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from comfy_execution.utils import get_executing_context

log = logging.getLogger("sagepatch")
listeners: list[Callable[[str, dict[str, Any]], None]] = []  # Called with an event's name and its details.
_said: set[str] = set()
# By kind, since patches nest: a block compiles inside the attention patch's model call.
_speakers: ContextVar[Mapping[str, str | None]] = ContextVar("sagepatch_speakers", default=MappingProxyType({}))


def executing_node() -> str | None:
    context = get_executing_context()
    return None if context is None else context.node_id


@contextlib.contextmanager
def speaking_for(kind: str, node: str | None) -> Iterator[None]:
    """Progress and reports of that kind, from this thread, are shown on that node."""
    token = _speakers.set({**_speakers.get(), kind: node})
    try:
        yield
    finally:
        _speakers.reset(token)


def say_once(message: str, level: int = logging.WARNING) -> None:
    """Once in the log until ComfyUI restarts. A warning also reaches each editor that is opened later."""
    if message not in _said:
        _said.add(message)
        log.log(level, "SagePatch: %s", message)
    if level >= logging.WARNING:
        _tell("warning", {"text": message})


def patched(kind: str, node: str | None) -> None:
    """The node has new settings, so its last report no longer holds."""
    _show(kind, node, {})


def progress(text: str, kind: str = "compile") -> None:
    log.info("SagePatch: %s", text)
    _show(kind, _speakers.get().get(kind), {"progress": text})


def publish(kind: str, text: str, data: dict[str, Any], needs_attention: bool) -> None:
    """One log entry for a run. Handlers find the report as data in the record's `sagepatch` attribute."""
    log.log(logging.WARNING if needs_attention else logging.INFO, "%s", text, extra={"sagepatch": {kind: data}})
    _show(kind, _speakers.get().get(kind), {"report": data, "needs_attention": needs_attention})


def _show(kind: str, node: str | None, details: dict[str, Any]) -> None:
    _tell("status", {"kind": kind, "node": node, **details})


def _tell(event: str, details: dict[str, Any]) -> None:
    for listener in listeners:
        listener(event, details)
