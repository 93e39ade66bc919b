"""Scratch environments that borrow torch from this one, so that nothing large is downloaded."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

PACK = Path(__file__).resolve().parents[2]
SITE = Path(sysconfig.get_path("platlib"))
# Root may write anywhere, unless it gives that right up.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []


def beside_this_python(name):
    """Something that cli/bootstrap.py has set up."""
    if not (path := Path(sys.prefix, name)).exists():
        pytest.fail(f"{path} is missing. Run the tests with `python cli/bootstrap.py test`.")
    return path


def packaging_tool(name):
    return beside_this_python("packaging-tools") / ("Scripts" if sys.platform == "win32" else "bin") / name


class Environment:
    def __init__(self, folder, hidden=None):
        """`hidden` holds patterns of packages that it does not borrow; ["*"] leaves it empty."""
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin" / "python"
        self.site = next(folder.glob("lib/python*/site-packages"))
        borrowed = SITE
        if hidden:
            (borrowed := folder.with_name(f"{folder.name}-borrowed")).mkdir()
            for entry in SITE.iterdir():
                if not any(map(entry.match, hidden)):
                    (borrowed / entry.name).symlink_to(entry)
        (self.site / "borrowed.pth").write_text(str(borrowed), encoding="utf-8")

    def contents(self):
        return contents(self.folder)


def contents(folder):
    """Every file with its bytes, and every folder."""
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts and not path.is_symlink())
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in paths}


def variables(**changes):
    """Borrowed packages have their bytecode beside them."""
    merged = {**os.environ, "PYTHONPYCACHEPREFIX": None, "PYTHONDONTWRITEBYTECODE": "1", **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(*command, cwd=None, typed=b"", **changes):
    """The status, and all output."""
    pipes = {"input": typed, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    finished = subprocess.run(list(map(str, command)), cwd=cwd, env=variables(**changes), timeout=900, **pipes)
    return finished.returncode, finished.stdout.decode(errors="replace")


def succeed(*command, **options):
    status, output = run(*command, **options)
    assert status == 0, output
    return output
