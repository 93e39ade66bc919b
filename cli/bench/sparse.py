"""Sparse attention on trained activations: error against time, beside Comfy Kitchen's Sol-Attn and Spark-Attn."""

import functools
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ...attention.backends import SPARSE
from ...attention.call import Call
from ...attention.sparsity.budgets import AIM, MENDED, SHARE, Budgets
from ..errors import CommandError
from .activations import dinov2, pixels_of
from .tables import table

PIXELS = 2520  # 32,401 tokens, about as many as Wan has at 480p.
HEADS_IN_A_CALL = 24  # Of size 64: as much work as Wan 1.3B's 12 of 128.
STEPS = 20
AIMS, TAUS, KEPT = (0.02, 0.03, 0.045, 0.06, AIM), (0.0, 0.5, 1.0, 1.3), (0.05, 0.1, 0.2, 0.3, 0.5)
Inputs = tuple[Tensor, Tensor, Tensor]
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # NHD.


class _Swapped(TorchFunctionMode):
    """Hands a model's calls of SDPA to another attention."""

    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self._attention = attention

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not scaled_dot_product_attention:
            return function(*args, **kwargs or {})
        return self._attention(*(x.transpose(1, 2) for x in args[:3])).transpose(1, 2)


def _exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def _kitchen() -> Any:
    try:
        from comfy_kitchen.backends import cuda

        cuda.sol_key_order  # noqa: B018
    except (ImportError, AttributeError) as error:
        raise CommandError("This Comfy Kitchen has no Spark-Attn to compare with. Update ComfyUI.") from error
    return cuda


def _ours(q: Tensor, k: Tensor, v: Tensor, form: str | None = None, budgets: Budgets | None = None) -> Tensor:
    from ...attention.sparsity.launch import sparse_attention

    call = Call(q, k, v, None, None)
    return sparse_attention(call, form or SPARSE.variants(call)[0], budgets or Budgets.fresh(q))


@torch.no_grad()
def run_dinov2(picture: Path | None, device: torch.device) -> tuple[list[Inputs], dict[str, float]]:
    """Its heads as a few calls, and how far its final features move when every layer is sparse."""
    spark = functools.partial(_kitchen().sol_attn, topk_ratio=0.2, key_order_from=0)
    model, layers = dinov2().to(device, torch.bfloat16), []
    pixels = pixels_of(picture, PIXELS).to(device, torch.bfloat16)

    def features(attention: Attention) -> Tensor:
        with _Swapped(attention):
            return model(pixels).last_hidden_state.float()

    def recorded(*inputs: Tensor) -> Tensor:
        layers.append(inputs)
        return _exact(*inputs)

    def settled(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        budgets = Budgets.fresh(q)
        for step in range(STEPS):
            out = _ours(q, k, v, budgets=budgets._replace(phase=step))
        return out

    exact = features(recorded)
    ways: dict[str, Attention] = {
        "triton_sparse, first step": _ours,
        f"triton_sparse, step {STEPS}": settled,
        "Spark-Attn, 20% kept": spark,
        "attention zeroed": lambda q, k, v: torch.zeros_like(q),
    }
    moved = {name: float((features(way) - exact).norm() / exact.norm()) for name, way in ways.items()}
    heads = (torch.cat(same, 2).split(HEADS_IN_A_CALL, 2) for same in zip(*layers, strict=True))
    return [(q.contiguous(), k.contiguous(), v.contiguous()) for q, k, v in zip(*heads, strict=True)], moved


def _point(calls: Sequence[Callable[[int], Tensor]], exact: Sequence[Tensor], steps: int) -> dict[str, float]:
    """Over every step of a run and every head. The GPU is kept busy, as in a model, so Python's time does not count."""
    errors, events = [], []
    for call, wanted in zip(calls, exact, strict=True):
        for step in range(steps):
            torch.cuda._sleep(4_000_000)
            events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
            events[-1][0].record()
            out = call(step)
            events[-1][1].record()
            norm = functools.partial(torch.linalg.vector_norm, dim=(1, 3), dtype=torch.float32)
            errors.append((norm(out - wanted) / norm(wanted)).flatten())
    every = torch.cat(errors).cpu()
    ms = statistics.fmean(start.elapsed_time(end) for start, end in events)
    return {"ms": ms, "mean": float(every.mean()), "worst": float(every.max())}


def _our_point(inputs: Sequence[Inputs], exact: Sequence[Tensor], form: str, aim: float) -> dict[str, float]:
    words = []

    def call(x: Inputs, budgets: Budgets, step: int) -> Tensor:
        out = _ours(*x, form, budgets._replace(phase=step, aim=aim))
        words.append(budgets.words.flatten(0, 1).clone())
        return out

    _ours(*inputs[0], form)
    point = _point([functools.partial(call, x, Budgets.fresh(x[0])) for x in inputs], exact, STEPS)
    means = torch.cat(words).mean(0).tolist()
    return point | {"share": means[SHARE], "redone": means[MENDED]}


def _peer_point(inputs: Sequence[Inputs], exact: Sequence[Tensor], ways: Sequence[Attention]) -> dict[str, float]:
    ways[0](*inputs[0])
    calls = [functools.partial(lambda way, x, _: way(*x), way, x) for way, x in zip(ways, inputs, strict=True)]
    return _point(calls, exact, 3)


@torch.no_grad()
def curves(inputs: Sequence[Inputs], forms: Sequence[str]) -> dict[str, dict[str, dict[str, float]]]:
    """Spark-Attn is given its row order for nothing. Our time includes regrouping, routing and the audit."""
    kitchen, exact = _kitchen(), [_exact(*x) for x in inputs]
    orders = [kitchen.sol_key_order(q, k) for q, k, _ in inputs]

    def peer(each: Sequence[dict[str, Any]]) -> dict[str, float]:
        return _peer_point(inputs, exact, [functools.partial(kitchen.sol_attn, **options) for options in each])

    return {
        **{
            f"triton_sparse/{form}": {f"aim {aim:.1%}": _our_point(inputs, exact, form, aim) for aim in AIMS}
            for form in forms
        },
        "Spark-Attn": {f"{kept:.0%} kept": peer([{"topk_ratio": kept, "order": x} for x in orders]) for kept in KEPT},
        "Sol-Attn": {f"tau {tau}": peer([{"tau": tau, "token_aug": 256}] * len(inputs)) for tau in TAUS},
    }


def measure(picture: Path | None, device: torch.device) -> dict[str, Any]:
    if device.type != "cuda" or SPARSE.problems(device):
        raise CommandError("The sparse table needs Triton and an NVIDIA GPU of the RTX 30 series or newer.")
    inputs, moved = run_dinov2(picture, device)
    forms = SPARSE.variants(Call(*inputs[0], None, None))
    return {"tokens": inputs[0][0].shape[1], "curves": curves(inputs, forms), "features": moved}


def as_text(figures: dict[str, Any]) -> str:
    rows = [
        [method, setting, f"{point['ms']:.2f}", f"{point['mean']:.1%}", f"{point['worst']:.1%}"]
        + [f"{point[key]:.1%}" if key in point else "" for key in ("share", "redone")]
        for method, points in figures["curves"].items()
        for setting, point in points.items()
    ]
    header = ["method", "setting", "ms", "mean error", "worst head", "work over dense", "heads redone"]
    features = table(["every layer", "final features moved"], [[n, f"{x:.1%}"] for n, x in figures["features"].items()])
    title = f"\nDINOv2-small at {figures['tokens']:,} tokens, {HEADS_IN_A_CALL} heads a call"
    return "\n\n".join([title, table(header, rows), features])


def draw(figures: dict[str, Any], device: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9.0, 3.8), layout="constrained")
    figure.suptitle(f"DINOv2-small, {figures['tokens']:,} tokens. {device}", fontsize=10, parse_math=False)
    for axes, (key, title) in zip(figure.subplots(1, 2), {"mean": "Mean", "worst": "Worst head"}.items(), strict=True):
        for method, points in figures["curves"].items():
            axes.plot(*zip(*((p["ms"], 100 * p[key]) for p in points.values()), strict=True), "o-", label=method)
        axes.set(title=title, xlabel="milliseconds a call", ylabel="error, %", xlim=(0, None), ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(fontsize=9)
    figure.savefig(file, dpi=110)
