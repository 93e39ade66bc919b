"""What Sage Attention Patch adds to a model's calls."""

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher

from ...attention import plan, selection
from ...attention.captured import capturing
from ...attention.precision import Precision
from ...attention.request import Request
from ...attention.run import Run
from ...attention.site import CHECK_INTERVAL
from ...compile_patches.blocks import find_blocks
from ...runtime.current import current
from ...runtime.errors import BadInputError
from ...runtime.forwards import wrapped_forwards
from ...runtime.parts import LEAST_TOLERANCE, Captured, Part
from .block_numbers import numbering, parse_blocks
from .chosen_attention import BACKEND_NODE, SPARSE_NODE, checkpoints_kernels, choosers, stock_may_be_inexact, taken_over
from .default_attention import DefaultAttention
from .model_call import HostCall
from .others import Others
from .picture_tokens import picture_tokens
from .triton_advice import advise_on_triton

TOLERANCE_IN_BOUNDS = 1.5  # How far a model's output may move, in multiples of what one attention call may.


@dataclass(frozen=True)
class AttentionSettings:
    request: Request
    start_percent: float = 0.0
    end_percent: float = 1.0
    exact_blocks: frozenset[int] = frozenset()
    checks: bool = True  # Off only to measure what checking costs.
    by_flag: bool = False  # A node is a choice of the user's for this model, and the launch flag is not.
    forced_share: float = 0.0  # Only to measure speed: the share of its tiles that sparse attention keeps.


def checked_settings(
    model: ModelPatcher, request: Request, start_percent: float, end_percent: float, exact_blocks: str
) -> AttentionSettings:
    if not 0 <= start_percent <= end_percent <= 1:
        raise BadInputError(
            f"start_percent is {start_percent:g} and end_percent {end_percent:g}. "
            "Both must be from 0 to 1, and the start no later than the end."
        )
    blocks = parse_blocks(exact_blocks, len(find_blocks(model.model.diffusion_model)))
    advise_on_triton(request, model.load_device, model.model.get_dtype_inference())
    selection.try_out(request, model.load_device, model.model.get_dtype_inference())
    return AttentionSettings(request, start_percent, end_percent, blocks)


class AttentionPart(Part):
    name = "attention"

    def __init__(self, settings: AttentionSettings, call: HostCall) -> None:
        request, self._network = settings.request, call.model.diffusion_model
        self._settings, self.by_flag = settings, settings.by_flag
        self._instead_of = taken_over(call.options)
        self.taken_from = [f"{BACKEND_NODE}'s {self._instead_of}"] if self._instead_of else []
        self.chosen_by = dict.fromkeys(choosers(self._network, call.options))  # Who else has attention in the model.
        keeps_exact = request.precision == "exact" and stock_may_be_inexact(self._network, call.options)
        self.required = request.backend != "auto" or keeps_exact
        bound = Precision[request.precision].bound(torch.bfloat16)
        self.tolerance = max(LEAST_TOLERANCE, TOLERANCE_IN_BOUNDS * bound)
        self.works = functools.partial(selection.works, device=call.device, dtype=call.model.get_dtype_inference())
        self.is_for_some_steps = (settings.start_percent, settings.end_percent) != (0, 1)
        self._schedule = Schedule(settings, call)
        self.run, self._trial_run = Run(settings.checks, in_model=True), Run(settings.checks, in_model=True)
        self._trial_steps = itertools.count()

    def prepare(self, _: Others) -> None:
        self._default = DefaultAttention(takes_over=not self.by_flag)
        dense, others = ([f"the checkpoint's {name}" for name in names] for names in checkpoints_kernels(self._network))
        self.taken_from += [] if self.by_flag else dense
        self.chosen_by |= dict.fromkeys(others + dense * self.by_flag)
        self._numbering = numbering(find_blocks(self._network))
        self._takes_image_keys = any(name.endswith(".k_img") for name, _ in self._network.named_modules())

    def subject(self, device: torch.device) -> object:
        settings = self._settings
        builds = selection.builds(settings.request, device)
        stock = self._instead_of, self.by_flag, self.required
        return tuple(settings.request), sorted(settings.exact_blocks), settings.checks, builds, stock

    @contextlib.contextmanager
    def applied(self, call: HostCall, trial: bool) -> Iterator[None]:
        with self._default.replaced(call.options), wrapped_forwards(self._numbering), self.replaying(call, trial):
            yield

    @contextlib.contextmanager
    def replaying(self, call: HostCall, trial: bool) -> Iterator[None]:
        run, request = self._trial_run if trial else self.run, self._settings.request
        if trial:  # It stands for the steps that are in range.
            run.step, run.request = next(self._trial_steps), request
        else:
            run.step, in_range = self._schedule.at(call.options.get("sigmas"))
            run.request = request if in_range else request.as_exact()
            run.is_replayed, run.compares_all = self.is_replayed, self.is_replayed and run.step % CHECK_INTERVAL == 0
        run.exact_blocks = self._settings.exact_blocks
        # Wan I2V's image cross-attention gives NaN when quantised, and ComfyUI 0.30 does not mark it.
        image = call.conditions.get("clip_fea") if self._takes_image_keys else None
        run.exact_keys = frozenset(() if image is None else (image.shape[-2],))
        self.chosen_by |= dict.fromkeys(choosers(self._network, call.options))  # Some come only at later steps.
        if request.precision == "fast":
            run.tries_sparse = SPARSE_NODE not in self.chosen_by  # The calls that it hands down are meant to be dense.
            run.picture_tokens, run.forced_share = picture_tokens(self._network, call), self._settings.forced_share
        with run.model_call():
            yield

    def graph_key(self) -> Hashable:
        run = current.attention
        run.read_ledger()
        return run.request, run.exact_keys, run.moves, any(site.fault for site in run.sites.values())

    def capturing(self) -> contextlib.AbstractContextManager[Captured]:
        return capturing(current.attention)

    def start_over(self) -> None:
        earlier, self.run = self.run, Run(self._settings.checks, in_model=True)
        self.run.report.add_preparation(earlier.report)
        self.run.backends_used = earlier.backends_used

    def was_hindered(self) -> bool:
        return plan.has_unfinished()

    def lacks(self) -> list[str]:
        backends = {kernel.partition("/")[0] for kernel, _ in self.run.report.passed_over}
        return [name for name in sorted(backends) if not self.works(name)]


class Schedule:
    """Counts the steps, and knows which lie between start_percent and end_percent."""

    def __init__(self, settings: AttentionSettings, call: HostCall) -> None:
        self._step, self._sigmas, self._in_range = 0, None, True
        self._is_settled = (settings.start_percent, settings.end_percent) == (0, 1)
        if not self._is_settled:
            to_sigma = call.model.model_sampling.percent_to_sigma
            self._lowest, self._highest = to_sigma(settings.end_percent), to_sigma(settings.start_percent)
            planned = call.options["sample_sigmas"].tolist()
            self._only_falls = planned == sorted(planned, reverse=True)

    def at(self, sigmas: Any) -> tuple[int, bool]:
        """Reading a sigma waits for the GPU, so it is read once a step, and only while the answer can change."""
        if sigmas is not self._sigmas:
            self._step, self._sigmas = self._step + 1, sigmas
            if not self._is_settled:
                sigma = sigmas.max().item()
                self._in_range = self._lowest <= sigma <= self._highest
                self._is_settled = self._only_falls and (sigma < self._lowest or (self._in_range and not self._lowest))
        return self._step, self._in_range
