"""Changes to the environment that are kept as a whole or undone as a whole, even after a kill.

Each change is written to a journal before it is made, and what it replaces is set aside, not deleted.
"""

import contextlib
import json
import os
import shutil
import signal
import uuid
from collections.abc import Iterator
from pathlib import Path

from ..errors import CommandError

FOLDER_NAME = ".sagepatch"  # Short, since Triton's own paths are long and Windows allows 260 characters.
JOURNAL = "journal.json"
ENDINGS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


class Transaction:
    def __init__(self, folder: Path) -> None:
        self.folder, self._journal = folder, folder / JOURNAL
        # A path, and the name under which its former content waits; empty if there was none.
        self._changes: list[tuple[str, str]] = []
        if self._journal.exists():
            self._changes = json.loads(self._journal.read_text(encoding="utf-8"))

    def set_aside(self, path: Path) -> None:
        """The path must be on the drive of the transaction's folder."""
        name = uuid.uuid4().hex[:6]  # What an earlier run could not delete must never be taken for this.
        self._record(path, name)
        path.rename(self.folder / name)

    def add(self, staged: Path, path: Path) -> None:
        """Merges folders, and never overwrites a file."""
        if not os.path.lexists(path):
            if not any(earlier == str(path) for earlier, _ in self._changes):
                self._record(path, "")
            shutil.move(staged, path)
        elif staged.is_dir():
            for child in sorted(staged.iterdir()):
                self.add(child, path / child.name)

    def undo(self) -> None:
        """Can be cut short and repeated."""
        for path, name in reversed(self._changes):
            try:
                if not name:
                    _remove(Path(path))
                elif os.path.lexists(self.folder / name):
                    _remove(Path(path))
                    (self.folder / name).rename(path)
            except OSError as error:
                raise CommandError(
                    f"{path} could not be put back as it was ({error.strerror}). "
                    "Close ComfyUI and run this again, which finishes undoing first."
                ) from error
        self.settle()

    def settle(self) -> None:
        """From here on nothing is undone."""
        self._journal.unlink(missing_ok=True)
        self._changes = []
        for leftover in self.folder.iterdir():
            if leftover.name != "lock":
                with contextlib.suppress(OSError):  # A loaded DLL stays until the next run.
                    _remove(leftover)

    def _record(self, path: Path, name: str) -> None:
        self._changes.append((str(path), name))
        with (draft := self._journal.with_suffix(".tmp")).open("w", encoding="utf-8") as file:
            json.dump(self._changes, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._journal)


def has_leftovers(site: Path) -> bool:
    return (site / FOLDER_NAME).exists()


def is_half_done(site: Path) -> bool:
    return (site / FOLDER_NAME / JOURNAL).exists()


@contextlib.contextmanager
def transaction(site: Path) -> Iterator[Transaction]:
    """First undoes what a killed run has left."""
    with _locked(site / FOLDER_NAME) as folder, _endings(signal.default_int_handler):
        changes = Transaction(folder)
        changes.undo()
        try:
            yield changes
        except BaseException:
            with _endings(signal.SIG_IGN):
                changes.undo()
            raise
        changes.settle()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[Path]:
    from filelock import FileLock, Timeout  # It comes with torch, which by now is known to be there.

    folder.mkdir(exist_ok=True)
    try:
        lock = FileLock(folder / "lock", timeout=0).acquire()
    except Timeout as error:
        raise CommandError("Another installer is at work on this Python. Let it finish.") from error
    try:
        with lock:
            yield folder
    finally:
        with contextlib.suppress(OSError):
            (folder / "lock").unlink(missing_ok=True)
            folder.rmdir()


@contextlib.contextmanager
def _endings(handler: "signal._HANDLER") -> Iterator[None]:
    earlier = {ending: signal.signal(ending, handler) for ending in ENDINGS}
    try:
        yield
    finally:
        for ending, former in earlier.items():
            signal.signal(ending, former)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()
