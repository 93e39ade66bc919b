"""What Compare Speed and Quality does: warms up, samples, and judges B against A."""

import math
import statistics
from dataclasses import dataclass

import comfy.utils
import scipy.special
import torch
from comfy.sd import VAE
from torch import Tensor

from ...runtime.current import with_current
from ...runtime.errors import BadInputError
from .editor import notices
from .timed_sampling import Latent, Sampled, Sampling, WithGuider, sample

WARM_UP_STEPS = 2
FEWEST_TIMED_STEPS = 2
SHORTEST_SECONDS = 1.0  # Both runs together. Less is at the mercy of whatever else the machine does.
DRIFT = 0.03  # A GPU's clock moves a step's time by about this much from run to run.
CONFIDENCE = 0.99
DIFFERENCE_GAIN = 8
MOST_PICTURES = 25


@dataclass
class Comparison:
    latent_a: Latent
    latent_b: Latent
    text: str
    pictures: Tensor | None  # Each holds A, B and their difference, side by side.


def compare(side_a: Sampling, side_b: Sampling, vae: VAE | None) -> Comparison:
    _require_one_family(side_a, side_b)
    warm_up = min(WARM_UP_STEPS, side_a.steps)
    bar = comfy.utils.ProgressBar(2 * (warm_up + side_a.steps))

    def measured(name: str, side: Sampling) -> Sampled:
        # Each is timed right after its own warm-up, since the other may push its weights out.
        notices.progress(f"warming up model {name}.", "compare")
        sample(side, warm_up, lambda: bar.update(1))
        notices.progress(f"timing model {name}.", "compare")
        return sample(side, side.steps, lambda: bar.update(1))

    with notices.speaking_for({"compare": notices.executing_node()}):
        with with_current(without_flag=True):
            a = measured("A", side_a)
        b = measured("B", side_b)
    lines = [_speed_verdict(a.step_seconds, b.step_seconds), _cost("A", a), _cost("B", b), _latent_error(a, b)]
    pictures = None
    if vae is not None:
        frames_a, frames_b = _decoded(vae, a.latent), _decoded(vae, b.latent)
        pictures = _side_by_side(frames_a, frames_b)
        lines.append(_picture_error(frames_a, frames_b))
        if len(pictures) < len(frames_a):
            lines.append(f"{len(pictures)} of {len(frames_a)} pictures are shown, evenly spaced.")
    notices.log.info("SagePatch comparison:\n  %s", "\n  ".join(lines))
    return Comparison(a.latent, b.latent, "\n".join(lines), pictures)


def _require_one_family(a: Sampling, b: Sampling) -> None:
    one, other = a.model.model, b.model.model
    # Each guider brings its own prompt, so there the latent alone must suit both.
    share_a_prompt = isinstance(a, WithGuider) or isinstance(one, type(other)) or isinstance(other, type(one))
    if not share_a_prompt or type(one.latent_format) is not type(other.latent_format):
        names = (type(model.model_config).__name__ for model in (one, other))
        raise BadInputError(
            "A is a {} model and B a {} model, which cannot be compared. ".format(*names)
            + "Connect two models of one family."
        )


def _cost(name: str, run: Sampled) -> str:
    # The mean, since a step cache makes its gain by skipping some steps.
    pace = f"{statistics.fmean(run.step_seconds) * 1000:.1f} ms a step" if run.step_seconds else "no step timed"
    peak, added = run.memory.peak / 2**30, (run.memory.peak - run.memory.before) / 2**30
    return f"{name}: {pace}, peak {run.memory.kind} {peak:.2f} GiB ({added:.2f} for sampling)."


def _speed_verdict(a: list[float], b: list[float]) -> str:
    if (count := min(len(a), len(b))) < FEWEST_TIMED_STEPS or sum(a) + sum(b) < SHORTEST_SECONDS:
        return "This run was too short to tell the speeds apart. Use more steps or a larger size."
    mean_a, mean_b = statistics.fmean(a), statistics.fmean(b)
    standard_error = math.sqrt(statistics.variance(a) / len(a) + statistics.variance(b) / len(b))
    if len(a) == len(b):  # A step cache on both sides skips the same steps, which is no scatter.
        standard_error = min(
            standard_error,
            statistics.stdev(x - y * mean_a / mean_b for x, y in zip(a, b, strict=True)) / math.sqrt(count),
        )
    doubt = float(scipy.special.stdtrit(count - 1, CONFIDENCE)) * standard_error  # Student's t.
    if abs(mean_a - mean_b) > max(doubt, DRIFT * mean_a):
        ratio = max(mean_a, mean_b) / min(mean_a, mean_b)
        return f"{'B' if mean_b < mean_a else 'A'} is {ratio:.2f}× as fast as {'A' if mean_b < mean_a else 'B'}."
    if doubt > DRIFT * mean_a:
        return "The steps' times vary too much to tell the speeds apart. Close other programs, or use more steps."
    return f"A and B are equally fast, to within {DRIFT:.0%}."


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
