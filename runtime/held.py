"""Changes a global for as long as any caller needs it, and then puts back what it was."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class HeldGlobal(Generic[Value]):
    """The latest holder's value counts. All share one saved value, which the last to leave restores."""

    def __init__(self, read: Callable[[], Value], write: Callable[[Value], object]) -> None:
        self._read, self._write = read, write
        self._lock = threading.Lock()
        self._held: list[Value] = []
        self._saved: Value

    def unheld_value(self) -> Value:
        """What it would be without us."""
        with self._lock:
            return self._unheld_value()

    def _unheld_value(self) -> Value:
        current = self._read()
        # A value that we did not write is somebody's newer choice.
        return self._saved if self._held and current == self._held[-1] else current

    @contextlib.contextmanager
    def held_at(self, value: Value) -> Iterator[None]:
        with self._lock:
            self._saved = self._unheld_value()
            self._write(value)
            self._held.append(value)
        try:
            yield
        finally:
            with self._lock:
                restored, written = self._unheld_value(), self._held[-1]
                del self._held[len(self._held) - 1 - self._held[::-1].index(value)]
                if not self._held:
                    self._write(restored)
                elif self._held[-1] != written:
                    self._saved = restored
                    self._write(self._held[-1])


def held_attribute(owner: object, name: str) -> HeldGlobal[Any]:
    return HeldGlobal(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))
