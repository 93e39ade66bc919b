"""A Ray actor with the methods of Raylight's worker that the node calls. That worker needs NCCL and a GPU of its own.

Like it, this one has ComfyUI on its path and not SagePatch, which only the node may bring.
"""

import datetime
import sys
from unittest import mock

import torch
from torch import distributed

from engines.bare_xfuser import import_layer


def one_block_wan():
    from support.host import SMALL, Fixture

    with mock.patch.dict(SMALL["wan"].config, num_layers=1):
        return Fixture("wan")


class Worker:
    def __init__(self, rank, ranks, meeting_file, comfyui):
        sys.path.insert(0, comfyui)
        from comfy.cli_args import args

        args.cpu = args.use_pytorch_cross_attention = True
        self.rank, self.ranks, self.model = rank, ranks, None
        self.parallel_dict = {"is_xdit": True, "attention": "TORCH_MATH"}
        self.xfuser = import_layer()
        distributed.init_process_group("gloo", f"file://{meeting_file}", datetime.timedelta(seconds=120), ranks, rank)

    def model_function_runner(self, function, *args, **kwargs):
        self.model = function(self.model, *args, **kwargs)

    def get_parallel_dict(self):
        return self.parallel_dict

    def set_parallel_dict(self, parallel_dict):
        self.parallel_dict = parallel_dict

    def has_imported(self, module):
        return module in sys.modules

    def load(self):
        self.wan = one_block_wan()
        self.model = self.wan.model

    def arrange(self, ring, ulysses):
        """With two ranks to a sequence, each pair works by itself."""
        from yunchang import set_seq_parallel_pg

        set_seq_parallel_pg(ulysses, ring, self.rank, self.ranks)
        self.parts = ring * ulysses
        self.group, _ = distributed.new_subgroups(self.parts)
        self.layer = self.xfuser.xFuserLongContextAttention(attn_type=self.xfuser.AttnType.TORCH_MATH)

    def split_attention(self, q, k, v):
        """From and to the whole sequence."""
        out = self.layer(None, *(x.chunk(self.parts, 1)[self.rank % self.parts] for x in (q, k, v)))
        parts = [torch.empty_like(out) for _ in range(self.parts)]
        distributed.all_gather(parts, out, self.group)
        return torch.cat(parts, 1)

    def sample(self):
        """Wan, with its self-attention through xfuser and its cross-attention through ComfyUI's hook."""
        from comfy.ldm.wan import model as wan

        whole = wan.optimized_attention

        def attention(q, k, v, heads, **options):
            if q.shape != k.shape:
                return whole(q, k, v, heads, **options)
            return self.split_attention(*(x.unflatten(2, (heads, -1)) for x in (q, k, v))).flatten(2)

        with mock.patch.object(wan, "optimized_attention", attention):
            sampled = self.wan.sample(self.model, steps=1)
        return sampled.latent, sampled.attention

    def bare(self, q, k, v):
        """In place of the model, since the patch holds only while a model samples."""
        results = []

        def forward(x, *args, **kwargs):
            results.append(self.split_attention(q, k, v))
            return x

        with mock.patch.object(self.model.model.diffusion_model, "forward", forward):
            report = self.wan.sample(self.model, steps=1).attention
        return results[0], report

    def xfuser_is_untouched(self):
        from xfuser.core.long_ctx_attention.ring import ring_flash_attn
        from yunchang.comm import all_to_all
        from yunchang.kernels import select_flash_attn_impl

        exchange = getattr(all_to_all.all_to_all_4D, "__name__", None)
        return ring_flash_attn.select_flash_attn_impl is select_flash_attn_impl and exchange == "all_to_all_4D"
