"""Everything that the pack tells the user passes through here: to the log, and to the editor if one listens."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from ....runtime.errors import describe, is_gpu_fault

log = logging.getLogger("sagepatch")
listeners: list[Callable[[str, dict[str, Any]], None]] = []  # Called with an event's name and its details.
_said: set[str] = set()
# By kind, since nodes nest: the other nodes' runs are inside a comparison.
_speakers: ContextVar[Mapping[str, str | None]] = ContextVar("sagepatch_speakers", default=MappingProxyType({}))


@contextlib.contextmanager
def optional(feature: str) -> Iterator[None]:
    """Surrounds a use of ComfyUI's or torch's insides. If they have changed, only that feature is lost."""
    try:
        yield
    except Exception as error:
        if is_gpu_fault(error):
            raise
        say_once(f"{feature} is off, as it does not fit this ComfyUI or torch ({describe(error)}). Update SagePatch.")


def executing_node() -> str | None:
    with optional("the status on the nodes"):
        from comfy_execution.utils import get_executing_context

        return getattr(get_executing_context(), "node_id", None)
    return None


@contextlib.contextmanager
def speaking_for(nodes: Mapping[str, str | None]) -> Iterator[None]:
    """Progress and reports of each kind, from this thread, are shown on that node."""
    token = _speakers.set({**_speakers.get(), **nodes})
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
