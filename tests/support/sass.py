"""Reads compiled kernels, with the tools that come with Triton."""

import os
import re
import subprocess
import tempfile
from collections import deque
from pathlib import Path

import triton

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"


def dump(cubin, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        environment = os.environ | {"NVDISASM_PATH": str(TOOLS)}
        return subprocess.check_output([TOOLS / "cuobjdump", option, file.name], text=True, env=environment)


def inner_loop(cubin):
    """The instructions on the shortest way from the first barrier back to it, which skips rare branches."""
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?(\S+)(.*?);"
    code = {int(address, 16): rest for address, *rest in re.findall(pattern, dump(cubin, "-sass"))}
    start = next(address for address, (_, name, _) in code.items() if name.startswith("BAR.SYNC"))
    ways, seen = deque([(start, [])]), set()
    while True:
        address, way = ways.popleft()
        if way and address == start:
            return way
        if address in seen:
            continue
        seen.add(address)
        condition, name, operands = code[address]
        if name.startswith("BRA"):
            ways.append((int(operands.rpartition("0x")[2], 16), [*way, name]))
        if condition or not name.startswith(("BRA", "EXIT")) or "," in operands:
            ways.append((address + 16, [*way, name]))
