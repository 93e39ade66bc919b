"""What Compare Speed and Quality does: warms up, samples, and judges B against A."""

import math
import statistics
from dataclasses import dataclass, replace

import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from torch import Tensor

from ...runtime.errors import BadInputError
from .editor import notices
from .timed_sampling import Latent, Sampled, Sampling, sample

WARM_UP_STEPS = 2
FEWEST_TIMED_STEPS = 4
SHORTEST_SECONDS = 1.0  # Both runs together. Less is at the mercy of whatever else the machine does.
DRIFT = 0.03  # A GPU's clock moves a step's time by about this much from run to run.
STANDARD_ERRORS = 3
DIFFERENCE_GAIN = 8
MOST_PICTURES = 6


@dataclass
class Comparison:
    latent_a: Latent
    latent_b: Latent
    text: str
    pictures: Tensor | None  # Each holds A, B and their difference, side by side.


def compare(model_a: ModelPatcher, model_b: ModelPatcher, sampling: Sampling, vae: VAE | None) -> Comparison:
    shapes = [tuple(sampling.start_for(model).shape) for model in (model_a, model_b)]
    if shapes[0] != shapes[1]:
        raise BadInputError(
            f"model_a makes latents of shape {shapes[0]} and model_b {shapes[1]}, which cannot be compared. "
            "Connect two models of one family."
        )
    warm_up = replace(sampling, steps=min(WARM_UP_STEPS, sampling.steps))
    bar = comfy.utils.ProgressBar(2 * (warm_up.steps + sampling.steps))

    def measured(name: str, model: ModelPatcher) -> Sampled:
        # Each is timed right after its own warm-up, since the other may push its weights out.
        notices.progress(f"warming up model {name}.", "compare")
        sample(model, warm_up, lambda: bar.update(1))
        notices.progress(f"timing model {name}.", "compare")
        return sample(model, sampling, lambda: bar.update(1))

    with notices.speaking_for({"compare": notices.executing_node()}):
        a, b = measured("A", model_a), measured("B", model_b)
    lines = [_cost("A", a), _cost("B", b), _speed_verdict(a.step_seconds, b.step_seconds), _latent_error(a, b)]
    pictures = None
    if vae is not None:
        frames_a, frames_b = _decoded(vae, a.latent), _decoded(vae, b.latent)
        pictures = _side_by_side(frames_a, frames_b)
        some = f"{len(pictures)} of {len(frames_a)} are shown. " if len(pictures) < len(frames_a) else ""
        lines += [_picture_error(frames_a, frames_b), f"{some}Left to right: A, B, difference ×{DIFFERENCE_GAIN}."]
    notices.log.info("SagePatch comparison:\n  %s", "\n  ".join(lines))
    return Comparison(a.latent, b.latent, "\n".join(lines), pictures)


def _cost(name: str, run: Sampled) -> str:
    # The mean, since a step cache makes its gain by skipping some steps.
    pace = f"{statistics.fmean(run.step_seconds) * 1000:.1f} ms a step" if run.step_seconds else "no step timed"
    peak, added = run.memory.peak / 2**30, (run.memory.peak - run.memory.before) / 2**30
    return f"{name}: {pace}, peak {run.memory.kind} {peak:.2f} GiB ({added:.2f} for sampling)."


def _speed_verdict(a: list[float], b: list[float]) -> str:
    too_short = "This run was too short to tell the speeds apart. Use more steps or a larger size."
    if min(len(a), len(b)) < FEWEST_TIMED_STEPS or sum(a) + sum(b) < SHORTEST_SECONDS:
        return too_short
    mean_a, mean_b = statistics.fmean(a), statistics.fmean(b)
    doubt = STANDARD_ERRORS * math.sqrt(statistics.variance(a) / len(a) + statistics.variance(b) / len(b))
    if abs(mean_a - mean_b) > max(doubt, DRIFT * mean_a):
        ratio = max(mean_a, mean_b) / min(mean_a, mean_b)
        return f"{'B' if mean_b < mean_a else 'A'} is {ratio:.2f}× as fast as {'A' if mean_b < mean_a else 'B'}."
    return too_short if doubt > DRIFT * mean_a else f"A and B are equally fast, to within {DRIFT:.0%}."


def _parts(latent: Latent) -> list[Tensor]:
    """A latent with sound holds the video's first."""
    samples = latent["samples"]
    return list(samples.unbind()) if samples.is_nested else [samples]


def _latent_error(a: Sampled, b: Sampled) -> str:
    x, y = (torch.cat([part.flatten().cpu().double() for part in _parts(run.latent)]) for run in (a, b))
    if broken := [name for name, values in (("A", x), ("B", y)) if not values.isfinite().all()]:
        return f"Latent error: none can be given, as there is NaN or infinity in {' and '.join(broken)}."
    if torch.equal(x, y):
        return "Latent error: 0%. The latents are identical."
    error = float((y - x).norm() / x.norm())
    return f"Latent error: {error:.3%} of A." if error >= 1e-5 else "Latent error: under 0.001% of A."


def _decoded(vae: VAE, latent: Latent) -> Tensor:
    """As (pictures or frames, height, width, channels), from 0 to 1."""
    frames = vae.decode(_parts(latent)[0])
    if frames.ndim < 4:
        raise BadInputError("This VAE makes no pictures. Disconnect it to compare the latents alone.")
    return frames.flatten(0, -4).nan_to_num_(0.0, 1.0, 0.0)


def _picture_error(frames_a: Tensor, frames_b: Tensor) -> str:
    sums = torch.zeros(5, dtype=torch.float64)
    for a, b in zip(frames_a, frames_b, strict=True):  # One at a time: a video in float64 would fill the memory.
        x, y = a.flatten().cpu().double(), b.flatten().cpu().double()
        sums += torch.stack([(x - y).abs().sum(), (x - y).square().sum(), x @ y, x @ x, y @ y])
    absolute, squared, product, energy_a, energy_b = (sums / frames_a.numel()).tolist()
    psnr = f"{-10 * math.log10(squared):.1f} dB" if squared else "infinite"
    cosine = f"{product / math.sqrt(energy_a * energy_b):.6f}" if energy_a and energy_b else "undefined (all black)"
    return f"Pictures: MAE {absolute:.6f}, PSNR {psnr}, cosine {cosine}."


def _side_by_side(frames_a: Tensor, frames_b: Tensor) -> Tensor:
    shown = torch.linspace(0, len(frames_a) - 1, min(len(frames_a), MOST_PICTURES)).round().long()
    a, b = frames_a[shown, ..., :3].float(), frames_b[shown, ..., :3].float()
    return torch.cat([a, b, ((a - b).abs() * DIFFERENCE_GAIN).clamp(max=1)], dim=2)
