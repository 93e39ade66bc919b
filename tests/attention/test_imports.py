"""What loading the pack may and may not do, each in a process of its own."""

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
