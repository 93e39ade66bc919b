"""One picture from a diffusers pipeline with SagePatch attention, on one GPU or shared out among several.

python diffusers_multi_gpu.py black-forest-labs/FLUX.1-dev "a fox in snow"
torchrun --nproc-per-node 2 diffusers_multi_gpu.py black-forest-labs/FLUX.1-dev "a fox in snow" --ulysses 2
"""

import argparse
import os

import torch
from diffusers import ContextParallelConfig, DiffusionPipeline

from sagepatch.attention.engines.diffusers import register
from sagepatch.attention.engines.sampling import sampling

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a folder or a Hub name")
parser.add_argument("prompt")
parser.add_argument("--ring", type=int, default=1)
parser.add_argument("--ulysses", type=int, default=1)
parser.add_argument("--backend", default="auto")
parser.add_argument("--precision", default="balanced")
parser.add_argument("--steps", type=int, default=28)
parser.add_argument("--size", type=int, default=1024)
parser.add_argument("--output", default="picture.png")
options = parser.parse_args()

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks != options.ring * options.ulysses:
    parser.error(f"--ring times --ulysses must equal torchrun's --nproc-per-node, which is {ranks}")
device = torch.device("cpu")
if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))

backend = register(options.backend, options.precision)
pipeline = DiffusionPipeline.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
pipeline.transformer.set_attention_backend(backend)
if ranks > 1:
    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    split = ContextParallelConfig(ring_degree=options.ring, ulysses_degree=options.ulysses)
    pipeline.transformer.enable_parallelism(config=split)

with sampling(pipeline.transformer) as report:
    noise = torch.Generator().manual_seed(0)  # Every rank must start from the same noise.
    size = {"height": options.size, "width": options.size}
    picture = pipeline(options.prompt, **size, num_inference_steps=options.steps, generator=noise).images[0]
if rank == 0:
    picture.save(options.output)
    print(report.as_text())
if ranks > 1:
    torch.distributed.destroy_process_group()
