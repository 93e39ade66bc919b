"""What Compile Model adds to a model's calls."""

import contextlib
import logging
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn

from ...attention.request import check_choice
from ...compile_patches import config, warm_up
from ...compile_patches.blocks import is_linear
from ...compile_patches.cache import cache_in
from ...compile_patches.compiler import Arguments, CompiledModel, CompileReport, Host
from ...compile_patches.fp16_guard import accumulation_is_on
from ...compile_patches.graphs import CompileOptions
from ...compile_patches.stand_ins import NORMS, Slot, Weights
from ...runtime import torch_private
from ...runtime.errors import OUT_OF_MEMORY
from ...runtime.parts import Captured, Part
from ...runtime.storage import cache_folder
from .authors import is_trusted
from .block_arguments import put_override_outside, with_closures_outside, with_one_segment
from .chosen_attention import is_overridden
from .editor import notices
from .model_call import HostCall, optional_module, options_in
from .others import Others, has_wrappers
from .reloaded_classes import SharedClasses

ACCUMULATION_CHOICES = ("auto", "disable", "warn")
SCOPES = ("blocks", "model")
SHAPES = ("auto", "static", "dynamic")
PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
UNET_POSITION = ("block", "block_index", "transformer_index", "activations_shape")
INSIDE_BLOCKS = re.compile("attn|middle_patch|mlp_patch")
PATCHED = "another node patches it from inside; no action is needed"
WRAPPED = "another node, such as EasyCache, wraps the whole model; set `scope` to `blocks`"
# An opaque layer has no backward pass, and a compiled one would go unchecked.
TRAINING = "it is being trained; no action is needed"
WEIGHTS = "making weights inputs of a graph"


class CompileSettings(NamedTuple):
    options: CompileOptions
    fp16_accumulation: str


def checked_settings(options: CompileOptions, fp16_accumulation: str) -> CompileSettings:
    check_choice("fp16_accumulation", fp16_accumulation, ACCUMULATION_CHOICES)
    check_choice("scope", options.scope, SCOPES)
    check_choice("shapes", options.shapes, SHAPES)
    check_choice("mode", options.mode, tuple(config.MODES))
    return CompileSettings(options, fp16_accumulation)


@dataclass
class CapturedBlocks(Captured):
    report: CompileReport
    compiled_calls: int = 0
    eager_calls: int = 0

    def replayed(self) -> None:
        self.report.compiled_calls += self.compiled_calls
        self.report.eager_calls += self.eager_calls


class CompilePart(Part, Host):
    name = "compile"

    def __init__(self, options: CompileOptions, call: HostCall) -> None:
        warm_up.wait()
        config.require_compiler()
        if lacking := config.missing({**config.SAFE, **config.MODES[options.mode]}):
            said = f"this torch has no {', '.join(lacking)}. Compiled blocks are checked as ever; no action is needed."
            notices.say_once(said, logging.INFO)
        Host.__init__(self, cache_in(cache_folder() / "c"))
        self._options, self._network, self._device = options, call.model.diffusion_model, call.device
        self._dtype = call.model.get_dtype_inference()
        self._read_patches(call)

    def prepare(self, others: Others) -> None:
        self.patches = others.names
        self._written_out = optional_module("written_out", "fusing Comfy Kitchen's ops")
        self._fetchers = optional_module("weight_fetchers", "compiling blocks that fetch their own weights")
        self._pager = optional_module("dynamic_vram", "fetching paged weights for a graph")
        self._weights = None
        if self._fetchers and (weights := optional_module("block_weights", WEIGHTS)):
            with notices.optional(WEIGHTS):
                self._weights = weights.ModelWeights(self._network, self._device, self._dtype, self._pager)
        self._classes = SharedClasses(self._network)
        # Whoever else is inside a UNet block may read its position, which would cost a graph for each block.
        blocks = [module for module in self._network.modules() if type(module).__name__ == "BasicTransformerBlock"]
        self._unet_blocks = {block: not others.modules.isdisjoint(block.modules()) for block in blocks}
        self._segmented = {cls for cls in set(map(type, self._network.modules())) if _takes_segments(cls)}
        self._with_others = others.modules
        with self._classes.applied():
            self._compiled = CompiledModel(self._network, self._options, self)

    @property
    def check_failed(self) -> bool:
        return self.report.check_failed or self.fault not in (None, OUT_OF_MEMORY)

    def subject(self, device: torch.device) -> object:
        """With what keeps blocks uncompiled."""
        is_patched = self._model_is_patched if self._options.scope == "model" else self._is_patched
        return tuple(self._options), is_patched, sorted(map(str, self._replaced_places)), self._is_overridden

    def _read_patches(self, call: HostCall) -> None:
        """Also those that a verdict's call leaves out, or it would compile and time blocks that the run cannot."""
        options = call.options | call.left_out
        patches, replacements = (options.get(kind) or {} for kind in ("patches", "patches_replace"))
        self._is_patched = any(patches[place] for place in patches if INSIDE_BLOCKS.search(place))
        self._model_is_patched = any(patches.values()) or any(replacements.values())
        self._replaced_places = {place for name in ("attn1", "attn2") for place in replacements.get(name, ())}
        self._is_overridden = is_overridden(options)

    @contextlib.contextmanager
    def applied(self, call: HostCall, trial: bool) -> Iterator[None]:
        self._read_patches(call)
        self.sizes = tuple(call.shapes())
        if isinstance(schedule := call.options.get("sample_sigmas"), Tensor):
            torch_private.private("maybe_mark_dynamic")(schedule, 0)  # At a graph break Dynamo guards all options.
        counts = self.report.compiled_calls, self.report.eager_calls
        with contextlib.ExitStack() as stack:
            if self._options.scope == "model" and has_wrappers(call.options, WrappersMP.DIFFUSION_MODEL):
                self.report.eager_calls += 1
                self.report.fallbacks[type(self._network).__name__] = WRAPPED
            else:
                stack.enter_context(self._classes.applied())
                stack.enter_context(self._compiled.swapped_in())
            if self._compiled.has_stand_ins and self._fetchers:
                stack.enter_context(self._fetchers.through_slots())
            if self._compiled.has_stand_ins and self._pager:
                stack.enter_context(self._pager.buffers_protected())
            if self._written_out:
                stack.enter_context(self._written_out.while_tracing())
            yield
        if trial:
            self.report.compiled_calls, self.report.eager_calls = counts

    def graph_key(self) -> Hashable:
        return len(self.report.fallbacks), accumulation_is_on()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Captured]:
        report, captured = self.report, CapturedBlocks(self.report)
        counts = report.compiled_calls, report.eager_calls
        try:
            yield captured
        finally:
            captured.compiled_calls = report.compiled_calls - counts[0]
            captured.eager_calls = report.eager_calls - counts[1]
            report.compiled_calls, report.eager_calls = counts

    def start_over(self) -> None:
        self.report.compiled_calls = self.report.eager_calls = 0

    def was_hindered(self) -> bool:
        return any(cause != PATCHED for cause in self.report.fallbacks.values())

    def manages(self, layer: nn.Module) -> bool:
        weight: Any = layer.weight
        return (
            hasattr(layer, "_v")  # Dynamic VRAM pages it in.
            or bool(getattr(layer, "weight_function", None) or getattr(layer, "bias_function", None))
            or type(weight) not in (Tensor, nn.Parameter)
            or weight.device != self._device
            or weight.dtype not in PLAIN_DTYPES
            # ComfyUI's cast could be traced, but slowly, and with many guards.
            or (getattr(layer, "comfy_cast_weights", False) and (is_linear(layer) or isinstance(layer, NORMS)))
        )

    def weights_for(self, block: nn.Module, slots: list[Slot]) -> Weights:
        """Other people's code around a layer may change its weights after the block's have been fetched."""
        if self.patches:
            suspects = self._with_others.intersection(block.modules())
            around = [m for m in suspects if torch_private.hooks_of(m) or not is_trusted(m.forward)]
            around += [block] if torch_private.global_hooks() else []
            inside = {layer for module in around for layer in module.modules()}
            for slot in slots:
                slot.stays_opaque = slot.layer in inside
        if self._weights:
            with notices.optional(WEIGHTS):
                return self._weights.for_block(slots)
        return Weights()

    def prepared(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | str:
        """Patches can keep state or draw Python's random numbers, which a graph would not follow."""
        if torch.is_grad_enabled():
            return TRAINING
        if self._model_is_patched if block is self._network else self._is_patched:
            return PATCHED
        if block in self._unet_blocks:
            options = dict(kwargs.get("transformer_options", {}))
            stage = options.get("block") or ()
            places = (stage, (*stage, options.get("block_index", 0)))
            if self._unet_blocks[block] or self._is_overridden or not self._replaced_places.isdisjoint(places):
                return PATCHED
            for key in UNET_POSITION:  # No patch is for this position, so one graph serves all.
                options.pop(key, None)
            kwargs = {**kwargs, "transformer_options": options}
        # Wan's first block gets a transposed input, which would cost a graph of its own.
        if args and isinstance(args[0], Tensor) and args[0].ndim == 3:
            args = (args[0].contiguous(), *args[1:])
        if type(block) in self._segmented and len(args) > 2 and block not in self._with_others:
            args = (args[0], *with_one_segment(*args[:3]), *args[3:])
        if self._options.fullgraph:  # Running outside the graph takes a break in it.
            return args, kwargs, None
        if any(map(callable, (*args, *kwargs.values()))):
            args = tuple(map(with_closures_outside, args))
            kwargs = {name: with_closures_outside(x) for name, x in kwargs.items()}
        if self._is_overridden and is_overridden(options := options_in(args, kwargs)):
            return args, kwargs, put_override_outside(options)
        return args, kwargs, None

    def compiling(self, what: str) -> None:
        self.check_cancelled()
        notices.progress(f"compiling {what}.")

    def check_cancelled(self) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()


def _takes_segments(cls: type) -> bool:
    """Is it MiniMax H3's block, with its own `forward`?"""
    code = getattr(vars(cls).get("forward"), "__code__", None)
    return code is not None and code.co_varnames[2:4] == ("t_emb", "mod_segments")
