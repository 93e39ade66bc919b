"""Runs scripts under the real torchrun, on loopback, and reads what the ranks recorded."""

import gc
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import torch

TESTS = Path(__file__).parents[1]
RANK_SCRIPT = TESTS / "engines" / "diffusers_rank.py"
# torch would ask a DNS server for the name of each client's address.
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0", "HF_HUB_OFFLINE": "1"}


def launch(folder, jobs, **environment):
    """Each job is a number of ranks, a script and its arguments."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    path = os.pathsep.join(map(os.path.abspath, [TESTS, *inherited]))
    environment = {**os.environ, **ON_LOOPBACK, "PYTHONPATH": path, **environment}
    command = [sys.executable, "-m", "engines.torchrun", json.dumps(jobs, default=str)]
    subprocess.run(command, cwd=folder, env=environment, timeout=600, check=False)


def outcomes(folder, ranks, case):
    """One for each rank."""
    files = [folder / f"{rank}-of-{ranks}.json" for rank in range(ranks)]
    found = [json.loads(file.read_text()).get(case) if file.exists() else None for file in files]
    assert None not in found, f"a rank never finished {case!r}; see the output of the launch"
    return found


def assert_served(found, backend, calls, bound):
    for outcome in found:
        assert "raised" not in outcome, outcome["traceback"]
        assert outcome["calls"] == {backend: calls} and not outcome["redone"], outcome
        assert outcome["error"] < bound, outcome


def _prepare_to_fork():
    """Does once what would cost each rank twenty seconds, and stands in for the GPUs that diffusers counts."""
    from diffusers import FluxPipeline  # noqa: F401

    attention = runpy.run_path(str(TESTS.parent / "__init__.py"))["_import"]("attention")
    for backend, dtype in (("triton_int8", torch.float32), ("triton_fp8", torch.bfloat16)):
        x = torch.ones(1, 1, 1, 32, dtype=dtype)
        for lse in (False, True):  # The kernel's trial.
            attention.attend(x, x, x, backend=backend, return_lse=lse)
    torch.compile(lambda x: x + 1, backend="eager")(x)
    gc.freeze()  # Otherwise each rank's collector copies every page.
    torch._C._get_accelerator = lambda: torch.device("cpu")
    torch.accelerator.device_count = lambda: 1


def _main(jobs):
    from torch.distributed import run

    if torch.cuda.is_available():  # CUDA does not survive a fork.
        start = []
    else:
        start = ["--start-method=fork", "--run-path"]
        _prepare_to_fork()
    for ranks, *command in jobs:
        run.main(["--standalone", "--local-addr=localhost", f"--nproc-per-node={ranks}", *start, *command])


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
