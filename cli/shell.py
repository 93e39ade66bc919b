"""Commands for this very interpreter, as a user would type them, and the output of other programs."""

import contextlib
import importlib.machinery
import importlib.util
import locale
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from .comfyui import PACK
from .errors import CommandError


def python() -> list[str]:
    """A portable ComfyUI runs with -s, which hides the packages of the user's other Pythons."""
    return [sys.executable, *["-s"] * bool(sys.flags.no_user_site)]


def typed(words: Iterable[str | Path], windows: bool = sys.platform == "win32") -> str:
    """For Command Prompt or a POSIX shell. Paths get double quotes, in which a variable can replace a user's name."""

    def quoted(word: str) -> str:
        if re.fullmatch(r"[\w.-]+|/[a-z]", word):
            return word
        return '"' + (word if windows else re.sub(r'(["$`\\])', r"\\\1", word)) + '"'

    return " ".join(quoted(str(word)) for word in words)


def own_command(*arguments: str) -> str:
    """Works for a clone and for a wheel, whose script may not be on the PATH."""
    return typed([*python(), PACK / "__init__.py", *arguments])


def package_tool(action: str) -> list[str] | None:
    """`pip install` or `pip uninstall` for this interpreter. Environments made by uv have no pip."""
    unasked = ["--yes"] * (action == "uninstall")
    # Asked through the usual finders, setuptools would switch itself off, and Inductor could no longer import it.
    if importlib.machinery.PathFinder.find_spec("pip"):
        return [*python(), "-m", "pip", action, *unasked]
    if uv := shutil.which("uv"):
        return [uv, "pip", action, "--python", sys.executable]
    if ensurepip := importlib.util.find_spec("ensurepip"):
        for wheel in Path(ensurepip.origin or "").parent.glob("_bundled/pip-*.whl"):
            return [*python(), str(wheel / "pip"), action, *unasked]  # pip runs from its wheel, uninstalled.
    return None


def package_command(action: str, *arguments: str) -> str:
    return typed([*(package_tool(action) or [*python(), "-m", "pip", action]), *arguments])


@contextlib.contextmanager
def starting(program: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(
            f"{Path(program).name} could not be started ({error.strerror or error}). "
            "Allow it in your virus scanner, or close other programs to free memory, then run this again."
        ) from error


def decoded(output: bytes) -> str:
    """Compilers on Windows write in the console's code page, which is not always the one that Python expects."""
    try:
        return output.decode("utf-8")
    except UnicodeDecodeError:
        return output.decode(locale.getpreferredencoding(False), errors="replace")


def last_lines(output: bytes, count: int) -> str:
    lines = [line.strip()[:300] for line in decoded(output).splitlines() if line.strip()]
    return "\n".join(lines[-count:])
