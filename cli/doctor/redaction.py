"""Takes the user's name and secrets out of a text. Variables replace the name, so commands still run."""

import contextlib
import getpass
import os
import re
import sys
from pathlib import Path

HIDDEN = "<hidden>"
SECRET_VARIABLE = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|_KEY", re.IGNORECASE)
SHORTEST_SECRET = 8  # A value such as "1" or "true" is a switch.
TOKENS = re.compile(
    r"\b(hf_|gh[pousr]_|github_pat_|sk-|pypi-)[\w-]{20,}"
    r"|(?<=://)[^/\s@]+(?=@)"  # A login in an address.
    r"|(?:(?<=token=)|(?<=key=)|(?<=bearer ))[^\s&\"']+",
    re.IGNORECASE,
)
SEPARATOR, END_OF_NAME = r"[\\/]+", r"(?![^\W_])"


def redacted(text: str, windows: bool = sys.platform == "win32") -> str:
    for name, value in os.environ.items():
        if SECRET_VARIABLE.search(name) and len(value) >= SHORTEST_SECRET:
            text = text.replace(value, HIDDEN)
    text = TOKENS.sub(HIDDEN, text)
    home, user = ("%USERPROFILE%", "%USERNAME%") if windows else ("${HOME}", "${USER}")
    case = re.IGNORECASE if windows else 0
    folder = os.environ.get("USERPROFILE", "") if windows else os.path.expanduser("~")
    if len(parts := re.split(SEPARATOR, folder.rstrip("\\/"))) > 1:
        path = SEPARATOR.join(map(re.escape, parts))
        text = re.sub(rf"(?<![\w.}}]){path}(?![\w-]|\.\w)", home, text, flags=case)
    if windows:  # TEMP often holds the profile's short name, such as JOHNSM~1.
        text = re.sub(rf"\b[A-Z]:{SEPARATOR}Users{SEPARATOR}[^\\/]{{1,6}}~\d", home, text, flags=case)
    for name in _user_names(folder):
        # Only as part of a path, since a user may be called "user" or "sage".
        text = re.sub(rf"(?:(?<=[\\/])|(?<=torchinductor_)){re.escape(name)}{END_OF_NAME}", user, text, flags=case)
        text = re.sub(rf"([\\/][^\s\\/]*[_-]){re.escape(name)}{END_OF_NAME}", rf"\1{user}", text, flags=case)
    return text


def _user_names(home: str) -> list[str]:
    with contextlib.suppress(OSError, KeyError, ImportError):  # A container's user may have no name.
        return [getpass.getuser()]
    return [name for name in [Path(home).name] if name]
