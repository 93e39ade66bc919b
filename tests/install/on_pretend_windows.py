"""Runs the real `sagepatch install` as if on Windows with an RTX 4090, with its downloads on another server.

Arguments: the server's address, the hashes of the headers and of Sage, then the command's own.
PRETEND_TORCH is another torch's version and, after a comma, the Triton that it asks for.
"""

import os
import runpy
import sys
from dataclasses import replace
from pathlib import Path

load = runpy.run_path(str(Path(__file__).resolve().parents[2] / "__init__.py"))["_import"]
server, headers_hash, sage_hash, *arguments = sys.argv[1:]

machine = load("cli.machine")
machine.header_folders = lambda: {name: Path(sys.prefix, name) for name in ("include", "libs")}

catalogue, install = load("cli.packages.catalogue"), load("cli.install")
version, sage = catalogue.SAGE[13]
catalogue.SAGE[13] = version, catalogue.Download(f"{server}/sageattention-{version}-py3-none-any.whl", sage_hash)
catalogue.HEADERS[sys.version_info[:2]] = catalogue.Download(f"{server}/headers.zip", headers_hash)

torch_version, asked_for = os.environ.get("PRETEND_TORCH", "2.14.1,").split(",")
facts = {"torch": f"{torch_version}+cu130", "cuda": "13.0", "device": "cuda", "gpu": "RTX 4090", "generation": 89}
torch = load("cli.probing").Answer("works", facts=facts)
install._look = lambda: replace(
    machine.survey(torch), system="win32", architecture="x86_64", triton_for_torch=asked_for
)
sys.exit(load("cli").main(["install", *arguments]))
