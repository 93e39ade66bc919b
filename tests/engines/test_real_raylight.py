"""The node with Raylight's own worker and its Wan, on the CPU. Raylight is not on PyPI: RAYLIGHT_DIR names a clone."""

import os
import socket
import sys
from pathlib import Path

import pytest

from engines.local_ray import local_ray
from engines.ray_worker import one_block_wan
from engines.raylight_on_cpu import RaylightOnCpu
from engines.torchrun import TESTS
from sagepatch.cli.comfyui import find_comfyui
from support.host import Sampled
from support.tensors import DEVICE

# isort: split
from sagepatch.nodes.raylight_patch import SagePatchRaylight

pytestmark = [
    pytest.mark.skipif("RAYLIGHT_DIR" not in os.environ, reason="RAYLIGHT_DIR names no clone of Raylight"),
    pytest.mark.skipif(DEVICE.type != "cpu" or sys.platform != "linux", reason="gloo stands in for NCCL"),
]
TOLERANCE = 0.005


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    path = [TESTS, find_comfyui(), Path(os.environ["RAYLIGHT_DIR"]).resolve() / "src"]
    path += filter(None, [os.environ.get("PYTHONPATH")])  # It may hold the xfuser that this Raylight needs.
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("ray"))  # Ray puts the current folder on the workers' path.
        with local_ray(os.pathsep.join(map(str, path))) as ray:
            yield ray


@pytest.mark.parametrize(("ring", "ulysses"), [(2, 1), (1, 2), (2, 2)])
def test_wan_matches_one_process_until_the_patch_is_taken_out(ray, ring, ulysses):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    actor = ray.remote(RaylightOnCpu).options(num_cpus=0)
    workers = [actor.remote(rank, ring, ulysses, port) for rank in range(ring * ulysses)]

    def sample(backend):
        SagePatchRaylight.execute({"workers": workers}, backend)
        return ray.get([worker.sample.remote() for worker in workers])

    wan = one_block_wan()
    for latent, reports in sample("triton_int8"):
        assert [report["calls"] for report in reports] == [{"triton_int8": 2 * ring}]
        wan.assert_matches_stock(Sampled(latent, {}, {}, ""), TOLERANCE, steps=1)
    assert not any(reports for _, reports in sample("disabled"))
