"""Downloads and unpacks into a staging folder. Nothing here touches the environment."""

import hashlib
import http.client
import os
import shutil
import subprocess
import urllib.request
import zipfile
import zlib
from collections.abc import Container
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from ..errors import CommandError
from ..packages.catalogue import Download
from ..packages.plan import Package
from ..shell import last_lines, package_tool, starting

SILENT_SECONDS = 60
# Scripts (Triton's profiler, which nothing here needs), and bytecode, whose folder all packages share.
LEFT_OUT = ("bin", "Scripts", "__pycache__")
# A pip.ini with `user = true` forbids --target. A link into uv's cache would tie the two together.
TOOL_SETTINGS = {"PIP_USER": "0", "PIP_COMPILE": "0", "UV_LINK_MODE": "copy", "PYTHONIOENCODING": "utf-8"}


def download(source: Download, folder: Path) -> Path:
    file = folder / unquote(source.url.rpartition("/")[2])
    try:
        with urllib.request.urlopen(source.url, timeout=SILENT_SECONDS) as response:
            content = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise CommandError(
            f"{source.url} could not be downloaded ({error}). Check the connection, then run this again."
        ) from error
    if source.sha256 and (found := hashlib.sha256(content).hexdigest()) != source.sha256:
        raise CommandError(
            f"{file.name} has the SHA-256 {found}, not {source.sha256}. It was damaged or altered on the way. "
            "Run this again, on another network if the same happens."
        )
    file.write_bytes(content)
    return file


def stage_package(package: Package, folder: Path) -> None:
    """Leaves in `folder` what belongs in site-packages."""
    if (tool := package_tool("install")) is None:
        raise CommandError("This Python has neither pip nor ensurepip, and uv is not on the PATH. Install uv or pip.")
    source = [f"{package.name}=={package.version}" if package.version else package.name]
    if package.download:
        wheel = download(package.download, folder.parent)
        _open_archive(wheel).close()
        source = ["--no-index", str(wheel)]
    with starting(tool[0]):
        finished = subprocess.run(
            [*tool, "--quiet", "--no-deps", "--only-binary", ":all:", "--target", str(folder), *source],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **TOOL_SETTINGS},
            check=False,
        )
    if finished.returncode:
        raise CommandError(
            f"{package} could not be fetched:\n{last_lines(finished.stdout, 6)}\n"
            "Check the connection and the disk space, then run this again."
        )
    for name in LEFT_OUT:
        shutil.rmtree(folder / name, ignore_errors=True)
    (folder / ".lock").unlink(missing_ok=True)  # uv's.


def stage_headers(source: Download, folder: Path, wanted: Container[str]) -> None:
    """Unpacks the archive's top folders that are `wanted`, under their lower-case names."""
    file = download(source, folder.parent)
    with _open_archive(file) as archive:
        for member in archive.infolist():
            top, *rest = PureWindowsPath(member.filename).parts or ("",)
            if top.lower() in wanted and rest and not member.filename.endswith(("/", "\\")):
                target = folder.joinpath(top.lower(), *rest)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(archive.read(member))


def _open_archive(file: Path) -> zipfile.ZipFile:
    """Only if it is whole, and every name in it stays inside the folder that it is unpacked to."""
    try:
        with zipfile.ZipFile(file) as archive:
            names, damaged = archive.namelist(), archive.testzip()
        if damaged:
            raise zipfile.BadZipFile(f"{damaged} is damaged")
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise CommandError(f"{file.name} is not a whole archive ({error}). Run this again.") from error
    for name in names:
        # Windows drops dots and spaces from the end of a name, so ".. " climbs too.
        path = PureWindowsPath(name)
        if path.anchor or ":" in name or any(not part.strip(". ") for part in path.parts):
            raise CommandError(
                f"{file.name} holds {name!r}, which points outside its folder. "
                "Do not unpack that archive by hand; report it to SagePatch."
            )
    return zipfile.ZipFile(file)
