"""Sets up a private environment with nothing but Python, and runs a command in it.

    python cli/bootstrap.py demo | doctor | bench [options]
    python cli/bootstrap.py test [pytest's options]
    python cli/bootstrap.py lint

The environment and ComfyUI live in the user's cache folder; no other environment is changed.
"""

import hashlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

PACK = Path(__file__).resolve().parents[1]
TORCH = ["torch==2.14.1", "torchvision==0.29.1"]
WINDOWS_CUDA_INDEX = "https://download.pytorch.org/whl/cu130"  # PyPI's torch for Windows has no CUDA.
WINDOWS_TRITON = "triton-windows>=3.8,<3.9"
WINDOWS_PYTHON = "python=3.11"  # 3.12 asks WMI for the platform, which crashes Wine 8.
# It pins an older torch, and works with this one.
WITHOUT_DEPENDENCIES = ["torchaudio==2.11.1"]
TEST_SUBJECT = "sageattention==1.0.6"  # Kept off the path, so that most tests see a machine without Sage.
# Their sequence-parallel layer needs only torch, and xfuser's pipelines would bring much more.
ENGINES = ["xfuser==0.7.0", "yunchang==0.6.4"]
# A file stays in one process, since its tests share servers and compiled graphs.
SIDE_BY_SIDE = ["--numprocesses=logical", "--maxprocesses=4", "--dist=loadfile"]
# Hundreds of megabytes that sampling does not need.
SKIPPED = re.compile(
    r"(torch|torchvision|torchaudio|comfyui-workflow-templates|kornia|spandrel|comfy-angle)([=<>~ ]|$)"
)


def requirements(file: Path) -> list[str]:
    lines = (line.partition("#")[0].strip() for line in file.read_text(encoding="utf-8").splitlines())
    return [line for line in lines if line and not SKIPPED.match(line)]


def install(python: Path, *arguments: str, purpose: str = "") -> None:
    """Skips what this environment has been through before, unless other packages have served that `purpose` since."""
    digest = hashlib.sha256(repr(arguments).encode()).hexdigest()[:12]
    stamp = python.parents[1] / f"installed-{purpose or digest}"
    if not stamp.exists() or (purpose and stamp.read_text() != digest):
        print(f"Installing {' '.join(arguments)[:100]} ...", flush=True)
        if subprocess.call([str(python), "-m", "pip", "install", "--quiet", *arguments]):
            sys.exit("pip failed; its reason is above. Check the connection and the disk space, then run this again.")
        stamp.write_text(digest)


def environment(folder: Path, size: str) -> Path:
    """Its Python."""
    if not (folder / "created").exists():
        print(f"Creating {folder} (about {size}) ...", flush=True)
        venv.create(folder, with_pip=True, clear=True, symlinks=sys.platform != "win32")
        (folder / "created").touch()
    return folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def prepare(development: bool) -> tuple[Path, Path]:
    """The private Python, and ComfyUI's folder."""
    comfyui = runpy.run_path(str(PACK / "__init__.py"))["_import"]("cli.comfyui")
    folder = comfyui.workshop() / "python{}.{}".format(*sys.version_info)
    python = environment(folder, "6 GB")
    try:
        host = comfyui.find_comfyui(str(python))
    except comfyui.CommandError as error:
        sys.exit(str(error))
    if sys.platform == "win32" and shutil.which("nvidia-smi"):
        install(python, *TORCH, "--index-url", WINDOWS_CUDA_INDEX)
        install(python, WINDOWS_TRITON)
    install(python, *TORCH, *requirements(host / "requirements.txt"), purpose="host")
    install(python, "--no-deps", *WITHOUT_DEPENDENCIES)
    if development:
        install(python, *TORCH, *requirements(PACK / "tests" / "requirements.txt"))
        install(python, "--no-deps", *ENGINES)
        install(python, "--no-deps", "--upgrade", "--target", str(folder / "sage1"), TEST_SUBJECT)
        prepare_packaging_tools(folder / "packaging-tools")
        prepare_windows_python(folder / "windows-python")
    return python, host


def prepare_packaging_tools(folder: Path) -> None:
    """In an environment of their own, since comfy-cli pins packages that ComfyUI uses."""
    group = re.search(r"^packaging = (\[.*\])$", (PACK / "pyproject.toml").read_text(encoding="utf-8"), re.MULTILINE)
    assert group is not None  # Python 3.10 has no tomllib.
    install(environment(folder, "300 MB"), *json.loads(group[1]))


def prepare_windows_python(folder: Path) -> None:
    """For running install.bat under Wine. Those tests are skipped without it."""
    if shutil.which("wine") and shutil.which("micromamba") and not (folder / "created").exists():
        shutil.rmtree(folder, ignore_errors=True)
        options = ["--quiet", "--yes", "--platform", "win-64", "--channel", "conda-forge", "--prefix", str(folder)]
        if subprocess.call(["micromamba", "create", *options, WINDOWS_PYTHON]):
            sys.exit("micromamba failed; its reason is above. Check the connection, then run this again.")
        (folder / "created").touch()


def lint(python: str) -> int:
    with tempfile.TemporaryDirectory() as scratch:  # mypy needs the folder to bear the package's name.
        left_out = shutil.ignore_patterns(".*", "tests", "build", "dist", "*.egg-info")
        shutil.copytree(PACK, Path(scratch, "sagepatch"), ignore=left_out)
        mypy = ["mypy", "--config-file", str(PACK / "pyproject.toml"), "--cache-dir", str(PACK / ".mypy_cache")]
        return max(
            subprocess.call([python, "-m", "ruff", "check"], cwd=PACK),
            subprocess.call([python, "-m", "ruff", "format", "--check"], cwd=PACK),
            subprocess.call([python, "-m", *mypy, "-p", "sagepatch"], cwd=scratch),
        )


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__)
        return 0 if arguments else 2
    if not (3, 10) <= sys.version_info[:2] <= (3, 13):
        sys.exit("SagePatch needs Python 3.10 to 3.13. Run this with one of those.")
    command, *rest = arguments
    development = command in ("test", "lint")
    if development and sys.version_info < (3, 11):
        sys.exit("The tests need Python 3.11 or newer, as diffusers does. Run this with one of those.")
    python, host = prepare(development)
    os.environ["COMFYUI_DIR"] = str(host)
    if command == "lint":
        return lint(str(python))
    if command == "test":
        for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):  # Kept, so that a later run compiles less.
            os.environ.setdefault(variable, str(python.parents[1] / "compiled" / variable.partition("_")[0].lower()))
        return subprocess.call([str(python), "-m", "pytest", *(rest or SIDE_BY_SIDE)], cwd=PACK)
    return subprocess.call([str(python), str(PACK / "__init__.py"), *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
