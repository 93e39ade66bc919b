"""`sagepatch demo`: the main job, end to end, on a small model with random weights."""

import argparse
import importlib.util
import statistics
import tempfile
from pathlib import Path

import torch

from .harness.server import Server, device_flags
from .harness.workflows import attention_node, compile_node, sampling_workflow


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It uses COMFYUI_DIR or the ComfyUI that the pack sits in, else downloads ComfyUI 0.30.0."


def run(_: argparse.Namespace) -> int:
    on_gpu = torch.cuda.is_available()
    interpreted = not on_gpu and importlib.util.find_spec("triton") is not None
    model, steps = ("demo-wan", 8) if on_gpu else ("small-wan", 3)
    patches = [attention_node(backend="triton_int8" if interpreted else "auto"), compile_node()]
    print(f"Starting ComfyUI on {torch.cuda.get_device_name() if on_gpu else 'the CPU'} ...", flush=True)
    environment = {"TRITON_INTERPRET": "1"} if interpreted else {}
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), device_flags(), environment) as server:
        print(
            f"Sampling a small Wan with random weights, {steps} steps, as stock and through both nodes ...", flush=True
        )
        stock = server.run(sampling_workflow(model, steps=steps))
        patched = server.run(sampling_workflow(model, patches, steps=steps))

    stock_ms, patched_ms = (statistics.median(outcome.step_ms[1:]) for outcome in (stock, patched))
    print("\nKernels that ran:")
    for entry in patched.attention["shapes"]:
        print(f"  {entry['kernel']}: {entry['calls']} calls of {entry['shape']}")
    print(f"Block calls: {patched.compile['compiled_calls']} compiled, {patched.compile['eager_calls']} uncompiled")
    for block, cause in patched.compile["fallbacks"].items():
        print(f"  {block}: {cause}")
    first_step = f"{patched.step_ms[0] / 1000:.1f} s"
    print(f"Stock:     {stock_ms:.1f} ms a step")
    print(f"SagePatch: {patched_ms:.1f} ms a step ({stock_ms / patched_ms:.2f}x), first step {first_step}")
    print(f"Error of the final latent against stock: {patched.error_against(stock):.2%}")
    if interpreted:
        print("There is no GPU, so Triton's interpreter ran the kernel: its result counts, its time does not.")
    return 0
