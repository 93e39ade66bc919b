"""Samples as KSampler does, and measures each step's time and the peak of memory."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import comfy.sample
import psutil
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

Latent = dict[str, Any]
RATIOS = ("downscale_ratio_spacial", "downscale_ratio_temporal")
POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Sampling:
    """KSampler's inputs, but for the model."""

    positive: Any
    negative: Any
    latent_image: Latent
    seed: int
    steps: int
    cfg: float
    sampler_name: str
    scheduler: str
    denoise: float

    def start_for(self, model: ModelPatcher) -> Tensor:
        ratios = (self.latent_image.get(name) for name in RATIOS)
        return comfy.sample.fix_empty_latent_channels(model, self.latent_image["samples"], *ratios)


@dataclass
class Memory:
    kind: str
    before: int
    peak: int


@dataclass
class Sampled:
    latent: Latent
    step_seconds: list[float]  # Without the first step, which also loads the model.
    memory: Memory


def sample(model: ModelPatcher, sampling: Sampling, after_step: Callable[[], None]) -> Sampled:
    start, clock = sampling.start_for(model), _Clock(model.load_device)
    noise = comfy.sample.prepare_noise(start, sampling.seed, sampling.latent_image.get("batch_index"))

    def callback(*_: object) -> None:
        clock.mark()
        after_step()

    with _watching_memory(model.load_device) as memory:
        samples = comfy.sample.sample(
            model,
            noise,
            sampling.steps,
            sampling.cfg,
            sampling.sampler_name,
            sampling.scheduler,
            sampling.positive,
            sampling.negative,
            start,
            denoise=sampling.denoise,
            noise_mask=sampling.latent_image.get("noise_mask"),
            callback=callback,
            disable_pbar=True,
            seed=sampling.seed,
        )
    latent = {name: value for name, value in sampling.latent_image.items() if name not in RATIOS}
    return Sampled({**latent, "samples": samples}, clock.intervals(), memory)


class _Clock:
    """On CUDA it marks with events, since waiting for each step would add idle time that a sampler does not have."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []

    def mark(self) -> None:
        if self._device.type == "cuda":
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record(torch.cuda.current_stream(self._device))
        else:
            torch.zeros(1, device=self._device).item()  # Waits for a device of any kind.
            self._marks.append(time.perf_counter())

    def intervals(self) -> list[float]:
        if self._device.type != "cuda":
            return [end - start for start, end in itertools.pairwise(self._marks)]
        torch.cuda.synchronize(self._device)
        return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(self._marks)]


@contextlib.contextmanager
def _watching_memory(device: torch.device) -> Iterator[Memory]:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        memory = Memory("VRAM", torch.cuda.memory_allocated(device), 0)
        yield memory
        memory.peak = torch.cuda.max_memory_allocated(device)
        return
    process, done = psutil.Process(), threading.Event()
    memory = Memory("RAM", before := process.memory_info().rss, before)

    def poll() -> None:
        while not done.wait(POLL_SECONDS):
            memory.peak = max(memory.peak, process.memory_info().rss)

    poller = threading.Thread(target=poll, daemon=True)
    poller.start()
    try:
        yield memory
    finally:
        done.set()
        poller.join()
