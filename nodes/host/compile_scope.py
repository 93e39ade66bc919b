"""What Compile Model does around a run and around each model call."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management
import torch
from comfy.ldm.modules.attention import BasicTransformerBlock
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn

from ...attention.backends.base import nvidia_generation
from ...attention.request import check_choice
from ...attention.run import rehearsal, retry
from ...compile_patches import warm_up
from ...compile_patches.block_call import Arguments, CompileReport
from ...compile_patches.cache import cache_in
from ...compile_patches.compiler import CompiledModel, Host
from ...compile_patches.config import mode_refusal
from ...compile_patches.forwards import Forward, with_replaced_methods
from ...compile_patches.graphs import BlockKind, CompileOptions
from ...compile_patches.opaque_layers import NORMS
from ...compile_patches.paging import Stamps
from ...runtime.errors import BadInputError
from ...runtime.storage import cache_folder
from . import allocation_recorder, paged_loras, rope, weight_paging
from .attention_scope import KEY as ATTENTION_KEY
from .editor import notices
from .guard_scope import GuardScope
from .hook import OVERRIDE, Override
from .linear_shortcuts import FP8_DTYPES, Shortcuts
from .scope import ModelArguments, Options, patched_clone

KEY = "sagepatch.compile"
ACCUMULATION_CHOICES = ("auto", "disable", "warn")
SCOPES = ("blocks", "model")
SHAPES = ("auto", "static", "dynamic")
PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
UNET_POSITION = ("block", "block_index", "transformer_index", "activations_shape")
INSIDE_BLOCKS = re.compile("attn|middle_patch|mlp_patch")


def patch_compile(model: ModelPatcher, options: CompileOptions, fp16_accumulation: str) -> ModelPatcher:
    check_choice("fp16_accumulation", fp16_accumulation, ACCUMULATION_CHOICES)
    check_choice("scope", options.scope, SCOPES)
    check_choice("shapes", options.shapes, SHAPES)
    if refusal := mode_refusal(options.mode):
        raise BadInputError(refusal)
    return patched_clone(model, KEY, functools.partial(CompileScope, options, fp16_accumulation))


class CompileScope(GuardScope):
    def __init__(self, options: CompileOptions, fp16_accumulation: str) -> None:
        super().__init__(fp16_accumulation)
        self._options = options
        self._report = CompileReport()
        self._models: dict[nn.Module, tuple[CompiledModel, ComfyHost]] = {}

    @contextlib.contextmanager
    def around_run(self, model: BaseModel) -> Iterator[None]:
        try:
            with super().around_run(model):
                yield
            if self._models and not (self._report.compiled_calls or self._report.eager_calls):
                notices.say_once(
                    "No block reached Compile Model, most likely because another compile node took them. "
                    "Remove one of the two."
                )
        finally:
            if self._models:
                self._models.clear()
                notices.publish("compile", _as_text(self._report), dataclasses.asdict(self._report), False)

    def around_model_call(self, arguments: ModelArguments, proceed: Callable[[], Tensor]) -> Tensor:
        model = arguments.model.diffusion_model
        model = getattr(model, "_orig_mod", model)  # Another compile node may have swapped in its wrapper.
        if model not in self._models:
            warm_up.wait()
            host = ComfyHost(self._report, model, arguments.sigma.device)
            self._models[model] = CompiledModel(model, self._options, host), host
        compiled, host = self._models[model]
        host.kinds, host.options = compiled.kinds, arguments.options
        if self.action == "auto" and self._report.check_failed:
            self.action = "disable"
        paging = weight_paging.outside_graphs() if compiled.hides_layers else contextlib.nullcontext()
        with compiled.swapped_in(), paging, rope.written_out():
            return super().around_model_call(arguments, proceed)


class ComfyHost(Host):
    def __init__(self, report: CompileReport, model: nn.Module, device: torch.device) -> None:
        super().__init__(report, cache_in(cache_folder() / "c"))
        self._model, self._device = model, device
        # A norm in the graph fuses with its neighbours, but Triton has an fp8 type only from the RTX 40 series on.
        self._norm_dtypes = PLAIN_DTYPES + (FP8_DTYPES if nvidia_generation(device) >= 89 else ())
        self._shortcuts = Shortcuts()
        self._replaced = with_replaced_methods(model)
        self.kinds: list[BlockKind] = []
        self.options: Options = {}  # Of the running model call.

    def manages(self, layer: nn.Module) -> bool:
        weight: Any = layer.weight
        return (
            hasattr(layer, "_v")  # Dynamic VRAM pages it in.
            or bool(getattr(layer, "weight_function", None) or getattr(layer, "bias_function", None))
            or type(weight) not in (Tensor, nn.Parameter)
            or weight.device != self._device
            or weight.dtype not in (self._norm_dtypes if isinstance(layer, NORMS) else PLAIN_DTYPES)
        )

    def stamps_of(self, layers: list[nn.Module]) -> Stamps:
        return paged_loras.stamps_of(layers)

    def forward_of(self, layer: nn.Module) -> Forward:
        return self._shortcuts.through(layer)

    def objection(self, block: nn.Module, kwargs: dict[str, Any]) -> str | None:
        """Patches can keep state or draw random numbers, so a block that calls one cannot be run twice to check it."""
        patches, replacements = (self.options.get(kind) or {} for kind in ("patches", "patches_replace"))
        if block is self._model:
            wrappers = self.options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL, {})
            if any(wrappers[key] for key in wrappers if key != ATTENTION_KEY):
                return "another node, such as EasyCache, wraps the whole model; set `scope` to `blocks`"
            patched = any(patches.values()) or any(replacements.values())
        else:
            patched = any(patches[place] for place in patches if INSIDE_BLOCKS.search(place))
            # Such a method may read the block's position, which would cost a graph for each block.
            patched |= type(block) is BasicTransformerBlock and block in self._replaced
            if replacements and type(block) is BasicTransformerBlock:
                options = kwargs.get("transformer_options", {})
                stage = options.get("block") or ()
                places = {stage, (*stage, options.get("block_index", 0))}
                patched |= any(places & set(replacements.get(name, ())) for name in ("attn1", "attn2"))
        return "another node patches it from inside; no action is needed" if patched else None

    def patches(self, block: nn.Module) -> bool:
        return block in self._replaced or not _only_our_override(self.options)

    def simplify(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        # Wan's first block gets a transposed input, which would cost a graph of its own.
        if args and isinstance(args[0], Tensor) and args[0].ndim == 3:
            args = (args[0].contiguous(), *args[1:])
        # A UNet block looks up its own position among the patches. None is for it, so one graph serves all.
        if type(block) is BasicTransformerBlock and _only_our_override(
            options := kwargs.get("transformer_options", {})
        ):
            kwargs = {**kwargs, "transformer_options": {k: v for k, v in options.items() if k not in UNET_POSITION}}
        return args, kwargs

    def compiling(self, kind: BlockKind, reason: str) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        number = self.kinds.index(kind) + 1
        notices.progress(f"compiling {number} of {len(self.kinds)}, {kind.name} ({reason}).")

    def fell_back(self, message: str) -> None:
        notices.say_once(message)

    def irregular(self) -> contextlib.AbstractContextManager[object]:
        return allocation_recorder.paused()

    def rehearsal(self) -> contextlib.AbstractContextManager[object]:
        return rehearsal()

    def retry(self) -> contextlib.AbstractContextManager[object]:
        return retry()


def _only_our_override(options: Options) -> bool:
    override = options.get(OVERRIDE)
    return override is None or (isinstance(override, Override) and override.earlier is None)


def _as_text(report: CompileReport) -> str:
    text = f"SagePatch compile: {report.compiled_calls} block calls ran compiled, {report.eager_calls} uncompiled."
    if report.graphs:
        text += f" {report.graphs} new graphs in {report.seconds:.1f} s ({', '.join(dict.fromkeys(report.reasons))})."
    return text
