"""Raylight's real worker, with gloo and the CPU standing in for NCCL and a GPU of its own."""

import os
import runpy
import sys
from unittest import mock

import torch
from torch import distributed

from engines.ray_worker import one_block_wan
from engines.torchrun import TESTS


class RaylightOnCpu:
    def __init__(self, rank, ring, ulysses, port):
        from comfy.cli_args import args

        args.cpu = args.use_pytorch_cross_attention = True
        os.environ["MASTER_PORT"] = str(port)
        runpy.run_path(str(TESTS.parent / "__init__.py"))["_import"]("attention")  # For the model.
        self.wan = one_block_wan()
        import yunchang  # noqa: F401

        with mock.patch("torch.cuda.is_available", return_value=True):
            import raylight  # noqa: F401
        from raylight.distributed_worker.ray_worker import RayWorker

        sys.modules["xfuser.envs"]._is_cuda = lambda: False
        layout = {
            "global_world_size": ring * ulysses, "shard_size": ring * ulysses, "is_xdit": True, "is_fsdp": False,
            "ring_degree": ring, "ulysses_degree": ulysses, "attention": "TORCH_MATH", "sync_ulysses": False,
        }  # fmt: skip
        start, group = distributed.init_process_group, distributed.new_group
        with (
            mock.patch.multiple(
                torch.cuda, get_device_capability=lambda: (9, 0), set_device=mock.DEFAULT, device_count=lambda: 1
            ),
            mock.patch.multiple(
                distributed,
                init_process_group=lambda backend, **options: start("gloo", **options),
                new_group=lambda ranks, **options: group(ranks, backend="gloo"),
            ),
            mock.patch("torch.distributed.device_mesh.init_device_mesh"),
            mock.patch("xfuser.envs.get_device", return_value=torch.device("cpu")),
        ):
            self.worker = RayWorker(rank, 0, layout)
        self.worker.model = self.wan.model
        self.worker.patch_usp()

    def model_function_runner(self, *arguments):
        return self.worker.model_function_runner(*arguments)

    def get_parallel_dict(self):
        return self.worker.get_parallel_dict()

    def sample(self):
        from sagepatch.cli.instruments.random_models import random_inputs
        from support.host import listening

        positive, latent = random_inputs(self.wan.architecture)
        with listening() as records:
            (result,) = self.worker.common_ksampler(1, 1, 1.0, "euler", "simple", positive, positive, latent)
        return result["samples"], [record.sagepatch["attention"] for record in records]
