"""Changes a global for as long as any caller needs it, and then puts back what it was."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class HeldGlobal(Generic[Value]):
    """Overlapping holders share one saved value, so the last to leave restores it whatever the order."""

    def __init__(self, read: Callable[[], Value], write: Callable[[Value], object]) -> None:
        self._read, self._write = read, write
        self._lock = threading.Lock()
        self._holders = 0
        self._saved: Value
        self._written: Value

    def unheld_value(self) -> Value:
        """What it would be without us."""
        with self._lock:
            return self._unheld_value()

    def _unheld_value(self) -> Value:
        current = self._read()
        # A value that we did not write is somebody's newer choice.
        return self._saved if self._holders and current == self._written else current

    def hold(self, value: Value) -> None:
        with self._lock:
            self._saved, self._written = self._unheld_value(), value
            self._write(value)
            self._holders += 1

    def release(self) -> None:
        with self._lock:
            restored = self._unheld_value()
            self._holders -= 1
            if not self._holders:
                self._write(restored)

    @contextlib.contextmanager
    def held_at(self, value: Value) -> Iterator[None]:
        self.hold(value)
        try:
            yield
        finally:
            self.release()


def held_attribute(owner: object, name: str) -> HeldGlobal[Any]:
    return HeldGlobal(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))
