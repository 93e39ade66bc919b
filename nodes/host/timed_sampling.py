"""Samples as ComfyUI's own nodes do, and measures each step's time and the peak of memory."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import comfy.sample
import psutil
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

Latent = dict[str, Any]
RATIOS = ("downscale_ratio_spacial", "downscale_ratio_temporal")
POLL_SECONDS = 0.01


class Sampling:
    """One side of a comparison."""

    model: ModelPatcher
    latent_image: Latent
    steps: int

    def start(self) -> Tensor:
        ratios = (self.latent_image.get(name) for name in RATIOS)
        return comfy.sample.fix_empty_latent_channels(self.model, self.latent_image["samples"], *ratios)

    def run(self, steps: int, callback: Callable[..., None]) -> Tensor:
        raise NotImplementedError


@dataclass
class AsKSampler(Sampling):
    model: ModelPatcher
    positive: Any
    negative: Any
    latent_image: Latent
    seed: int
    steps: int
    cfg: float
    sampler_name: str
    scheduler: str
    denoise: float

    def run(self, steps: int, callback: Callable[..., None]) -> Tensor:
        start = self.start()
        noise = comfy.sample.prepare_noise(start, self.seed, self.latent_image.get("batch_index"))
        return comfy.sample.sample(
            self.model, noise, steps, self.cfg, self.sampler_name, self.scheduler, self.positive, self.negative, start,
            denoise=self.denoise, noise_mask=self.latent_image.get("noise_mask"), callback=callback, disable_pbar=True,
            seed=self.seed,
        )  # fmt: skip


@dataclass
class WithGuider(Sampling):
    """As SamplerCustomAdvanced samples."""

    guider: Any
    noise: Any
    sampler: Any
    sigmas: Tensor
    latent_image: Latent

    def __post_init__(self) -> None:
        self.model, self.steps = self.guider.model_patcher, max(len(self.sigmas) - 1, 0)

    def run(self, steps: int, callback: Callable[..., None]) -> Tensor:
        start = self.start()
        noise = self.noise.generate_noise({**self.latent_image, "samples": start})
        samples = self.guider.sample(
            noise, start, self.sampler, self.sigmas[: steps + 1].clone(),
            denoise_mask=self.latent_image.get("noise_mask"), callback=callback, disable_pbar=True,
            seed=self.noise.seed,
        )  # fmt: skip
        return samples.to(comfy.model_management.intermediate_device())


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


def sample(sampling: Sampling, steps: int, after_step: Callable[[], None]) -> Sampled:
    clock = _Clock(device := sampling.model.load_device)

    def callback(*_: object) -> None:
        clock.mark()
        after_step()

    with _watching_memory(device) as memory:
        samples = sampling.run(steps, callback)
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
