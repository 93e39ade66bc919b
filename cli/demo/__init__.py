"""`sagepatch demo`: the main job, end to end. A small trained model paints as stock and through both nodes."""

import argparse
import importlib.util
import math
import os
import statistics
import tempfile
from pathlib import Path

import torch

from ...attention import attend, recording
from ...attention.kernels.reference import reference_attention, worst_head_error
from ..errors import CommandError
from ..harness.server import Outcome, Server, device_flags
from ..harness.workflows import attention_node, compile_node, keep_node
from .model import PROMPTS, psnr
from .painting import STEPS, paint, require_weights
from .sheet import sheet

DIFFERENCE_GAIN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--prompt", type=lambda word: word.strip().lower(), choices=PROMPTS, default="coffee", help="what to paint")
    option("--seed", type=int, default=1)
    option("--output", type=Path, default=Path("sagepatch-demo.png"), metavar="FILE", help="(sagepatch-demo.png)")
    parser.epilog = "It uses COMFYUI_DIR or the ComfyUI that the pack sits in, else downloads ComfyUI 0.30.0."


def run(options: argparse.Namespace) -> int:
    require_weights()
    output = options.output.resolve()
    if output.suffix.lower() != ".png" or output.is_dir() or not os.access(output.parent, os.W_OK):
        raise CommandError(f"The picture cannot be saved as {output}. Give --output a .png file in a folder of yours.")
    if not 0 <= options.seed < 2**64:
        raise CommandError(f"--seed is {options.seed}. Give a whole number from 0 to {2**64 - 1}.")
    on_gpu = torch.cuda.is_available()
    device = torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(f"Starting ComfyUI on {device} ...", flush=True)
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), device_flags()) as server:
        print(f"Painting with a small trained Wan, {STEPS} steps, as stock and through both nodes ...", flush=True)
        stock = paint(server, [], options.prompt, options.seed)
        ours = paint(server, [attention_node(), compile_node(), keep_node()], options.prompt, options.seed)

    stock_ms, our_ms = (statistics.median(outcome.step_ms[1:]) for outcome in (stock, ours))
    decibels = psnr(ours.latent, stock.latent)
    likeness = "PSNR against stock: " + ("infinite, the same picture" if decibels == math.inf else f"{decibels:.1f} dB")
    _print_what_ran(ours)
    print(f"Stock:     {stock_ms:.1f} ms a step")
    print(f"SagePatch: {our_ms:.1f} ms a step ({stock_ms / our_ms:.2f}x), first step {ours.step_ms[0] / 1000:.1f} s")
    print("So small a model says little about speed. Outside this demo a node that gains nothing steps aside.")
    print(likeness)
    if not on_gpu:
        print(_interpreted_kernel())
    pictures = {
        f"Stock ComfyUI: {stock_ms:.1f} ms a step": stock.latent,
        f"SagePatch: {our_ms:.1f} ms a step": ours.latent,
        f"Their difference, {DIFFERENCE_GAIN} times brighter": (ours.latent - stock.latent).abs() * DIFFERENCE_GAIN,
    }
    try:
        sheet(pictures, f'"{options.prompt}", seed {options.seed}, on {device}. {likeness}').save(output)
    except OSError as error:
        raise CommandError(f"{output} cannot be written ({error.strerror}). Name another with --output.") from error
    print(f"The picture is in {output}")
    return 0


def _print_what_ran(ours: Outcome) -> None:
    print("\nKernels that ran:")
    for entry in ours.attention["shapes"]:
        print(f"  {entry['kernel']}: {entry['calls']} calls of {entry['shape']}")
    print(f"Block calls: {ours.compile['compiled_calls']} compiled, {ours.compile['eager_calls']} uncompiled")
    for block, cause in ours.compile["fallbacks"].items():
        print(f"  {block}: {cause}")


def _interpreted_kernel() -> str:
    """One call in Triton's interpreter, whose time says nothing about a GPU's."""
    if importlib.util.find_spec("triton") is None:
        return "There is no GPU and no Triton, so our own kernel did not run."
    os.environ["TRITON_INTERPRET"] = "1"
    q, k, v = torch.randn(3, 1, 256, 2, 128, generator=torch.Generator().manual_seed(0)).half()
    with recording() as report:
        out = attend(q, k, v, backend="triton_int8")
    assert isinstance(out, torch.Tensor)
    (served_by,) = report.as_data()["calls"]
    error = worst_head_error(out, reference_attention(q, k, v)[0])
    return f"There is no GPU, so Triton's interpreter ran one call: {served_by} is {error:.2%} off exact attention."
