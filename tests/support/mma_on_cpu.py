"""Runs the source of the `mma.sync` kernel on the CPU, built by g++ against mma_on_cpu.h."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

from sagepatch.attention.kernels import mma_launch

HEADER = Path(__file__).with_suffix(".h")


@functools.cache
def kernel(device, *configuration):
    """In place of `mma_launch.loaded_kernel`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        flags = ["-std=c++20", "-O1", "-march=native", "-ffp-contract=fast", "-fexpensive-optimizations", "-w"]
        flags += ["-shared", "-fPIC", "-fno-gnu-unique", f"-I{mma_launch.SOURCE.parent}"]
        built = f"{folder}/mma.so"
        subprocess.check_call(["g++", *flags, *mma_launch.macros(*configuration), "-x", "c++", HEADER, "-o", built])
        return SimpleNamespace(launch=ctypes.CDLL(built).launch)
