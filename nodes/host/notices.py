"""Everything that the pack tells the user passes through here."""

import logging
from typing import Any

log = logging.getLogger("sagepatch")
_said: set[str] = set()


def say_once(message: str, level: int = logging.WARNING) -> None:
    """Once until ComfyUI restarts."""
    if message not in _said:
        _said.add(message)
        log.log(level, "SagePatch: %s", message)


def progress(text: str) -> None:
    log.info("SagePatch: %s", text)


def publish(kind: str, text: str, data: dict[str, Any], needs_attention: bool) -> None:
    """One log entry for a run. Handlers find the report as data in the record's `sagepatch` attribute."""
    log.log(logging.WARNING if needs_attention else logging.INFO, "%s", text, extra={"sagepatch": {kind: data}})
