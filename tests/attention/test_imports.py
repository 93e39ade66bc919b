"""What loading the pack may and may not do, each in a process of its own."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

PACK = Path(__file__).parents[2]
LIBRARIES = {"triton", "sageattention", "sageattn3", "flash_attn", "flash_attn_interface", "comfy_kitchen", "kernels"}
SCRIPT = """
import runpy, socket, sys, torch
socket.socket.connect = torch.cuda._lazy_init = None
before = set(sys.modules)
load = runpy.run_path(sys.argv[1])["_import"]
for name in sys.argv[2:]:
    load(name)
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""


def test_the_torch_only_packages_load_no_host_and_no_kernel_library(tmp_path):
    modules = ["attention", *(f"compile_patches.{file.stem}" for file in PACK.glob("compile_patches/[!_]*.py"))]
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, PACK / "__init__.py", *modules], cwd=tmp_path)
    loaded = set(output.decode().split())
    assert "sagepatch" in loaded and not loaded & (LIBRARIES | {"comfy", "comfy_api"})


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for name in node.names:
                choices = (base / f"{name.name}.py", base / name.name / "__init__.py", base.with_suffix(".py"))
                yield next((choice for choice in choices if choice.is_file()), base / "__init__.py")


def test_imports_run_one_way_and_in_no_circle():
    ranks = {"runtime": 0, "attention": 1, "compile_patches": 1, "nodes": 2}
    imports = {file: set(imported_by(file)) for folder in ranks for file in PACK.glob(f"{folder}/**/*.py")}
    graphlib.TopologicalSorter(imports).prepare()
    for file, others in imports.items():
        own, *theirs = (each.relative_to(PACK).parts[0] for each in (file, *others))
        assert all(folder == own or ranks[folder] < ranks[own] for folder in theirs), file
