"""What each rank does under torchrun. It records every case's outcome, and the tests judge them.

Usage: diffusers_rank.py FOLDER GROUP...
"""

# ruff: noqa: E402
import contextlib
import datetime
import json
import os
import runpy
import sys
import time
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed._functional_collectives as collectives
from diffusers import ContextParallelConfig, ParallelConfig
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import distributed

runpy.run_path(str(Path(__file__).parents[2] / "__init__.py"))["_import"]("attention")

from engines.shards import exact_shard, unequal_shards
from sagepatch.attention import attend, recording, selection
from sagepatch.attention.backends import BACKENDS
from sagepatch.attention.engines.diffusers import register
from sagepatch.attention.engines.sampling import sampling
from sagepatch.attention.kernels.reference import worst_head_error
from support.planted import Planted
from support.tensors import DEVICE

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LAYOUTS = {"ring": (2, 1), "ulysses": (1, 2)} if RANKS == 2 else {"both": (2, 2)}
SIZE = (2000, 4, 128) if DEVICE.type == "cuda" else (200, 2, 32)  # Tokens, heads, dim. No tile divides a shard.
MESHES = {}


def split(layout, **options):
    if layout not in MESHES:
        names = ("ring", "ulysses")
        MESHES[layout] = distributed.device_mesh.init_device_mesh("cpu", LAYOUTS[layout], mesh_dim_names=names)
    return ContextParallelConfig(*LAYOUTS[layout], mesh=MESHES[layout], **options)


def bare(layout, backend, size=SIZE, kv_heads=None, mask=None, local_mask=False, causal=False, checks=True, **options):
    dtype = torch.float32 if backend == "triton_int8" else torch.bfloat16  # As in the small Flux, to share a trial.
    whole = unequal_shards(RANKS, *size, DEVICE, kv_heads, dtype)
    config = ParallelConfig(split(layout, **options))
    config.setup(RANK, RANKS, DEVICE, mesh=MESHES[layout])
    with recording(checks) as report, torch.no_grad():
        out = dispatch_attention_fn(
            *(x.tensor_split(RANKS, dim=1)[RANK] for x in whole),
            mask.tensor_split(RANKS, dim=-1)[RANK] if local_mask else mask,
            is_causal=causal, enable_gqa=bool(kv_heads), backend=register(backend), parallel_config=config,
        )  # fmt: skip
    return {"error": worst_head_error(out, exact_shard(RANK, RANKS, *whole, mask)), **report.as_data()}


def carried(layout, backend):
    """gloo is handed only host tensors. Unchecked, so that no result is redone behind the test's back."""
    if problems := BACKENDS[backend].problems(DEVICE):
        return {"absent": problems[0]}

    def through_host(name):
        collective = getattr(collectives, name)
        return mock.patch.object(
            collectives, name, lambda x, *args, **kwargs: collective(x.cpu(), *args, **kwargs).wait().to(x.device)
        )

    with through_host("all_gather_tensor"), through_host("all_to_all_single"):
        return bare(layout, backend, checks=False)


def flux(layout, compiled=False):
    from engines.small_flux import distance, predict, small_flux

    model = small_flux()
    stock = predict(model)
    model.set_attention_backend(register("triton_int8"))
    model.enable_parallelism(config=split(layout))
    if compiled:
        model.single_transformer_blocks[0].compile(fullgraph=True, backend="eager")
    with sampling(model) as report:
        error = distance(predict(model), stock)
        if compiled:
            with torch.compiler.set_stance("fail_on_recompile"):
                predict(model, seed=1)
    return {"error": error, **report.as_data()}


class Base2(Planted):
    def run(self, operands, call, variant):
        out, lse = super().run(operands, call, variant)
        return out, None if lse is None else lse * 1.442695


@contextlib.contextmanager
def planting(backend):
    with mock.patch.dict(BACKENDS, {backend.name: backend}):
        yield backend.name


def planted(layout, backend):
    with planting(backend) as name:
        return bare(layout, name)


def shared_cache():
    """Rank 0 selects and checks alone, which a collective would hang. Then all do at once, and after a restart."""

    def select(dim):
        with recording() as report:
            attend(*unequal_shards(1, 200, 2, dim))
        return report.as_data()

    with planting(Planted("rival", grade="high")):
        alone = select(16) if RANK == 0 else None
        distributed.barrier()
        together = select(24)
        distributed.barrier()
        selection.forget()
        return {"alone": alone, "together": together, "restarted": [select(16), select(24)]}


def cases(group):
    tokens = SIZE[0]
    padding = (torch.arange(tokens) % 7 > 1).view(1, 1, 1, tokens)
    for layout in LAYOUTS:
        if group == "carried":
            for backend in ("flash3", "sage", "triton_fp8"):
                yield f"carried {layout} {backend}", partial(carried, layout, backend)
            continue
        yield f"bare {layout}", partial(bare, layout, "triton_int8")
        yield f"flux {layout}", partial(flux, layout)
        yield f"fewer key heads {layout}", partial(bare, layout, "native", (tokens, 4, 16), kv_heads=1)
        yield f"mask {layout}", partial(bare, layout, "native", mask=padding)
        yield f"causal {layout}", partial(bare, layout, "native", causal=True)
        yield f"three heads {layout}", partial(bare, layout, "native", (tokens, 3, 16))
        yield f"no lse {layout}", partial(planted, layout, Planted("no_lse", lse=False))
        yield f"wrong lse {layout}", partial(planted, layout, Base2("base_2"))
    if group == "cpu" and RANKS == 2:
        ulysses = partial(bare, "ulysses", "native")
        yield "compiled ring", partial(flux, "ring", compiled=True)
        yield "compiled ulysses", partial(flux, "ulysses", compiled=True)
        yield "uneven ring", partial(bare, "ring", "triton_int8", (tokens + 1, *SIZE[1:]), ring_anything=True)
        yield "uneven ulysses", partial(ulysses, (tokens + 1, 3, 16), ulysses_anything=True)
        yield "split mask", partial(ulysses, mask=padding, local_mask=True)
        yield "mask by head", partial(ulysses, mask=padding.expand(1, 2, 1, tokens))
        yield "local square mask", partial(ulysses, mask=padding.expand(1, 1, tokens // 2, tokens), local_mask=True)
    if group == "cpu" and RANKS == 4:
        LAYOUTS["four"] = (1, 4)
        uneven = partial(bare, "four", "native", (tokens - 2, 4, 16), mask=padding[..., 2:], ulysses_anything=True)
        yield "uneven whole mask", uneven
        yield "uneven split mask", partial(uneven, local_mask=True)
        yield "shared cache", shared_cache


def main(folder, *groups):
    distributed.init_process_group("cpu:gloo", timeout=datetime.timedelta(seconds=120))
    outcomes = {}
    for name, case in (case for group in groups for case in cases(group)):
        started = time.perf_counter()
        try:
            outcome = case()
        except Exception as error:
            outcome = {"raised": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
        outcomes[name] = {**outcome, "seconds": time.perf_counter() - started}
        # After each case, so that a crash or a time limit loses only the rest.
        Path(folder, f"{RANK}-of-{RANKS}.json").write_text(json.dumps(outcomes))
        brief = {key: outcome[key] for key in ("error", "calls", "absent", "raised") if key in outcome}
        print(f"rank {RANK} of {RANKS}, {name}, {outcomes[name]['seconds']:.1f} s: {brief}", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
