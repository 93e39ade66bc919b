"""A Ray that stays on loopback and contacts nothing else."""

import contextlib
import os
import tempfile
from unittest import mock

from engines.torchrun import ON_LOOPBACK

QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system. Else it finds its address by way of a public DNS one.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # It would end our workers when other tests fill the memory.
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_niceness": "0",
    **ON_LOOPBACK,
}


@contextlib.contextmanager
def local_ray(path):
    """`path` is the workers' PYTHONPATH."""
    # Its sockets' paths must be short.
    with mock.patch.dict(os.environ, QUIET, PYTHONPATH=path), tempfile.TemporaryDirectory(prefix="ray") as folder:
        import ray
        from ray._private import node, ray_constants

        assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it was told to stay on loopback"
        # The API server asks three clouds' metadata services where it runs, even with statistics and dashboard off.
        with mock.patch.object(node.Node, "start_api_server"), mock.patch.object(node.Node, "start_monitor"):
            ray.init(
                "local", num_cpus=0, num_gpus=0, include_dashboard=False, object_store_memory=2**27, _temp_dir=folder
            )
        try:
            assert ray.util.get_node_ip_address() == "127.0.0.1"
            yield ray
        finally:
            ray.shutdown()
