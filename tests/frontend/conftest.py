import importlib.resources
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from frontend.editor import Editor
from playwright.sync_api import sync_playwright

from sagepatch.cli.comfyui import workshop
from sagepatch.cli.harness.server import Server, device_flags

NEWEST_FRONT_END = "1.62.3"
CHROMIUM_FLAGS = ["--disable-gpu", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def start_server(folder):
    (folder / "front-end").mkdir()
    flags = [*device_flags(), "--front-end-root", str(folder / "front-end")]
    server = Server(folder, flags, {"OMP_NUM_THREADS": "1"})  # Threads that fight for a busy core scatter the times.
    server.add_pack(Path(__file__).with_name("props"))
    server.add_pack(Path(__file__).with_name("template_props"))
    return server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("comfyui")) as running:
        yield running


@pytest.fixture(scope="session")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome", "msedge"))), None)
    if program is None:
        pytest.fail("These tests need Chromium on the PATH. Install it; on Debian the package is `chromium`.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS)


def front_end_files(version):
    """The pinned package is the one that ComfyUI's requirements name."""
    if version == "pinned":
        return Path(str(importlib.resources.files("comfyui_frontend_package") / "static"))
    target = workshop() / f"front-end-{NEWEST_FRONT_END}"
    if not target.exists():
        partial, package = target.with_name(f"{target.name}.part"), f"comfyui-frontend-package=={NEWEST_FRONT_END}"
        options = ["--quiet", "--no-deps", "--upgrade", "--target", str(partial)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, package], check=True)
        partial.rename(target)
    return target / "comfyui_frontend_package" / "static"


def pytest_collection_modifyitems(items):
    """Opening a front end takes seconds, so the newest one's tests follow all the others in their file."""
    places = [place for place, item in enumerate(items) if "editor" in item.fixturenames]
    ordered = sorted((items[place] for place in places), key=lambda item: "newest" in item.name)
    for place, item in zip(places, ordered, strict=True):
        items[place] = item


@pytest.fixture(scope="session")
def open_editors():
    return {}


@pytest.fixture
def editor(request, server, browser, open_editors):
    """An empty workflow. The parameter is the front end and the renderer; a page is kept while its front end is."""
    version, renderer = getattr(request, "param", "pinned-classic").split("-")
    if version not in open_editors:
        while open_editors:
            open_editors.popitem()[1].close()
        # One server does for both front ends, since it reads their files at each request.
        shutil.rmtree(server.folder / "front-end")
        shutil.copytree(front_end_files(version), server.folder / "front-end", ignore=shutil.ignore_patterns("*.map"))
        open_editors[version] = Editor(browser, server)
    editor = open_editors[version]
    editor.start_afresh(renderer)
    yield editor
    if folder := os.environ.get("SAGEPATCH_SCREENSHOTS"):
        editor.page.screenshot(path=Path(folder, re.sub(r"\W+", "-", request.node.name).strip("-") + ".png"))
    errors, editor.errors[:] = editor.errors_of_the_pack(), []
    assert not errors
