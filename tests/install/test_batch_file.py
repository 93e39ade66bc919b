"""install.bat under Wine, handing over to a real Windows Python, which has no torch."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from install.scratch import PACK, run, succeed, variables

WINDOWS_PYTHON = Path(sys.prefix, "windows-python")
needs_wine = pytest.mark.skipif(
    not (shutil.which("wine") and WINDOWS_PYTHON.exists()), reason="needs Wine, and micromamba for a Windows Python"
)
NO_TORCH = "This Python has no torch"


@functools.cache
def wine_command():
    """Debian's Wine has no preloader, so a randomly placed heap can land on 0x7ffe0000, which Windows needs.

    That process then fails to start, with WinError 1359. Some containers forbid fixed addresses.
    """
    fixed = ["setarch", "--addr-no-randomize"]
    return [*fixed, "wine"] if shutil.which("setarch") and run(*fixed, "true")[0] == 0 else ["wine"]


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("wine")
    settings = {"WINEPREFIX": prefix, "WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml=", "LC_ALL": "C.UTF-8"}
    settings |= {"PYTHONIOENCODING": "utf-8", "VIRTUAL_ENV": None, "CONDA_PREFIX": None, "DISPLAY": None}
    quiet = {"env": variables(**settings), "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    # Wine's services would otherwise start with each command, and hold its output open.
    subprocess.run(["wineserver", "--persistent=60"], check=True, **quiet)
    subprocess.run([*wine_command(), "winecfg", "-v", "win10"], check=True, **quiet)
    yield settings
    subprocess.run(["wineserver", "--kill"], **quiet)
    shutil.rmtree(prefix, ignore_errors=True)


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def place_pack(folder):
    shutil.copytree(PACK / "cli", folder / "cli", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("__init__.py", "install.bat"):
        shutil.copy(PACK / name, folder)
    return folder


def place_python(folder):
    """As an embedded one: no headers, and a ._pth file that keeps a script's folder off the path."""
    folder.mkdir(parents=True)
    shutil.copy(WINDOWS_PYTHON / "python.exe", folder)
    for entry in (*WINDOWS_PYTHON.glob("*.dll"), *(WINDOWS_PYTHON / "Library" / "bin").glob("*.dll")):
        if not entry.name.startswith(("api-ms", "ucrtbase")) and not (folder / entry.name).exists():
            (folder / entry.name).symlink_to(entry)
    library = [windows_path(WINDOWS_PYTHON / name) for name in ("Lib", "DLLs")]
    (folder / "python._pth").write_text("\n".join([*library, ".", "import site"]), encoding="utf-8")


def start(wine, pack, *arguments, **changes):
    """From its own folder, as Explorer starts it."""
    command = [*wine_command(), "cmd", "/c", "install.bat", *arguments]
    return run(*command, cwd=pack, typed=b"\r\n", **{**wine, **changes})


def chosen_python(output):
    return output.partition("Looking at ")[2].partition(" ...")[0]


def test_it_is_ascii_with_windows_line_endings():
    content = (PACK / "install.bat").read_bytes()
    assert content.isascii() and content.count(b"\n") == content.count(b"\r\n")


@needs_wine
@pytest.mark.parametrize("name", ["My ComfyUI", "AI (x86) [new]", "R&D", "Jörg 模型", "fast! ^_^"])
def test_a_double_click_in_a_portable_comfyui(wine, tmp_path, name):
    place_python(tmp_path / name / "python_embeded")
    status, output = start(wine, place_pack(tmp_path / name / "ComfyUI" / "custom_nodes" / f"SagePatch {name}"))
    assert chosen_python(output) == windows_path(tmp_path / name / "python_embeded" / "python.exe"), output
    assert status == 1 and NO_TORCH in output and "any key" in output


@needs_wine
@pytest.mark.parametrize(
    ("python", "pack"),
    [
        ("ComfyUI/.venv/Scripts", "ComfyUI/custom_nodes/SagePatch"),
        ("ComfyUI/venv/Scripts", "ComfyUI/custom_nodes/SagePatch"),
        ("venv/Scripts", "ComfyUI/custom_nodes/SagePatch"),
        ("standalone-env", "ComfyUI/custom_nodes/SagePatch"),
        ("env/Scripts", "env/Lib/site-packages/sagepatch"),
        ("active/Scripts", "anywhere"),
    ],
)
def test_it_finds_the_python_of_each_layout_before_the_active_one(wine, tmp_path, python, pack):
    root = tmp_path / "A & B (ü)"
    for folder in {python, "active/Scripts"}:
        place_python(root / folder)
    status, output = start(wine, place_pack(root / pack), "--dry-run", VIRTUAL_ENV=windows_path(root / "active"))
    assert chosen_python(output) == windows_path(root / python / "python.exe"), output
    assert status == 1 and NO_TORCH in output and "any key" not in output


@needs_wine
def test_arguments_and_the_status_pass_through(wine, tmp_path):
    place_python(tmp_path / "python_embeded")
    pack = place_pack(tmp_path / "ComfyUI" / "custom_nodes" / "SagePatch")
    assert start(wine, pack, "--yes", "--help")[0] == 0
    status, output = start(wine, pack, "--yes", "--wrong")
    assert status == 2 and "unrecognized arguments: --wrong" in output


@needs_wine
def test_without_a_python_it_says_what_to_run(wine, tmp_path):
    status, output = start(wine, pack := place_pack(tmp_path / "a" / "b" / "R&D (1)"))
    assert status == 1 and f'python "{windows_path(pack)}\\__init__.py" install' in output, output


@needs_wine
def test_the_doctor_runs_on_windows_and_hides_the_profile(wine, tmp_path):
    place_python(python := tmp_path / "Jörg" / "python_embeded")
    settings = {**wine, "PYTHONIOENCODING": None}
    script = f"import os, runpy; os.environ['USERPROFILE'] = {windows_path(python.parent)!a}; "
    script += f"runpy.run_path({windows_path(PACK / '__init__.py')!a}, run_name='__main__')"
    output = succeed(*wine_command(), python / "python.exe", "-c", script, "doctor", **settings)
    assert "portable, %USERPROFILE%\\python_embeded\\python.exe" in output and "PROBLEM torch" in output
