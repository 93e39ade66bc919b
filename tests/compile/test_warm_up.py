"""The compiler is loaded ahead, on another thread."""

import subprocess
import sys
from pathlib import Path

SCRIPT = """
import os, runpy, sys
warm_up = runpy.run_path(sys.argv[1])["_import"]("compile_patches.warm_up")
warm_up.STEPS = (("torch.no_such_module", None), ("torch", "no_such_function"), *warm_up.STEPS[1:])
warm_up.wait()
print("torch._inductor.compile_fx" in sys.modules)
warm_up.begin(), warm_up.begin(), warm_up.wait()
print(hasattr(sys.modules["torch._inductor.compile_fx"], "compile_fx"), sys.modules["torch"].cuda.is_initialized())
"""


def test_it_begins_once_and_gets_past_what_this_torch_lacks():
    pack = Path(__file__).parents[2] / "__init__.py"
    ended = subprocess.run([sys.executable, "-c", SCRIPT, pack], capture_output=True, text=True)
    assert ended.stdout.split() == ["False", "True", "False"] and "Traceback" not in ended.stderr
