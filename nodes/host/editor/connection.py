"""Connects the pack to ComfyUI's server, and sends its notices to the editor that queued the running workflow."""

import functools
import logging
import sys
from typing import Any

from ..packs import kjnodes
from . import notices


@functools.cache  # A second copy of the pack shares this module, and must not connect again.
def connect() -> None:
    # Programs that use ComfyUI as a library load the nodes with no server.
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    if server is None:
        return
    with notices.optional("the SagePatch tab"):
        from . import routes

        routes.add_to(server.routes)
    with notices.optional("replacing KJNodes' nodes"):
        kjnodes.offer_replacements(server)
    sender = _Sender(server)
    notices.listeners.append(sender.send)
    notices.log.addHandler(sender)


class _Sender(logging.Handler):
    """As a handler it also passes on the warnings that go straight to the log."""

    def __init__(self, server: Any) -> None:
        super().__init__(logging.WARNING)
        self._server = server
        self._warned_in: dict[str, str] = {}  # A warning, and the last prompt in which it was sent.

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "sagepatch"):
            self.send("warning", {"text": record.getMessage().removeprefix("SagePatch: ")})

    def send(self, event: str, details: dict[str, Any]) -> None:
        try:
            self._send(event, details)
        except Exception:
            notices.listeners.remove(self.send)  # Or the warning would come back here.
            notices.log.removeHandler(self)
            with notices.optional("the status on the nodes"):
                raise

    def _send(self, event: str, details: dict[str, Any]) -> None:
        running = list(self._server.prompt_queue.currently_running.values())
        if not running or self._server.client_id is None:
            return
        prompt = running[0][1]
        if event == "warning":  # The guard repeats its own at each model call.
            if self._warned_in.get(details["text"]) == prompt:
                return
            self._warned_in[details["text"]] = prompt
        self._server.send_sync(f"sagepatch.{event}", {**details, "prompt": prompt}, self._server.client_id)
