"""The one scope of all our nodes: their settings on a model, and a supervisor for each model in a sampling run."""

import collections
import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP, WrapperExecutor, WrappersMP
from torch import Tensor

from ...attention.selection import retry_unfinished_plans
from ...runtime.forwards import put_back, wrapped_forwards
from ...runtime.frames import with_room
from ...runtime.replay import MOST_CAPTURES, REPLAY, Replay
from ...runtime.saved_inputs import SavedInputs
from ...runtime.supervisor import BeginAgain, Supervisor
from ...runtime.verdict import Record
from . import guard
from .allocation_recorder import outside_any_recording, recorder_known
from .attention_part import AttentionPart, AttentionSettings
from .chosen_attention import take_over
from .compile_part import CompilePart, CompileSettings
from .editor import notices
from .model_call import KEY, HostCall, Options, add_innermost, options_in
from .others import Others, has_wrappers, only_comfyui_samples, others_inside, without_others
from .pinned_conditioning import host_pins_memory, pinned
from .replayed_model import ReplayedModel, can_capture
from .reports import TITLES, Supervised, publish

OWN_SCOPE = "sagepatch_scope"  # An attribute of a guider's second model, during a run.


@dataclass(frozen=True)
class Patches:
    """What our nodes have set on a model. It is that model's wrapper around each sampling run."""

    attention: AttentionSettings | None = None
    compile: CompileSettings | None = None
    guard: str | None = None
    timed: bool = True  # Off only to measure and test on models too small to gain: no part then steps aside for speed.
    replayed: bool = True  # Off only to measure and test without CUDA graphs.
    nodes: dict[str, str | None] = field(default_factory=dict)  # Which node shows each report.

    def __call__(self, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Any:
        scope, error = Scope(self), None
        # The guider's options are a copy made for this run, and reach every device's thread. Other nodes may copy
        # them deeply, which leaves a function as it is, but not a method's object.
        options = executor.class_obj.model_options["transformer_options"]
        add_innermost(options, WrappersMP.SAMPLER_SAMPLE, lambda *a, **k: scope.around_sampler(*a, **k))
        add_innermost(options, WrappersMP.APPLY_MODEL, lambda *a, **k: _around_model(scope, *a, **k))
        retry_unfinished_plans()
        try:
            with scope.until_run_ends:
                return executor(*args, **kwargs)
        except BaseException as raised:
            error = raised
            raise
        finally:
            scope.report(error)
            del error  # Its traceback holds this frame.

    def over(self, other: "Patches") -> "Patches":
        """These, and the other's settings of each kind that these lack."""
        kinds = {kind: getattr(self, kind) or getattr(other, kind) for kind in ("attention", "compile", "guard")}
        return replace(self, **kinds, nodes=other.nodes | self.nodes)


def patches_of(model: ModelPatcher) -> Patches:
    return next(iter(model.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY)), Patches())


def patched(model: ModelPatcher, **settings: Any) -> ModelPatcher:
    """A clone. A later node's settings replace those of an earlier node of its kind."""
    clone, patches, node = model.clone(), patches_of(model), notices.executing_node()
    clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    patches = replace(patches, **settings, nodes=patches.nodes | dict.fromkeys(settings, node))
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, patches)
    for event, callback in ((CallbacksMP.ON_PREPARE_STATE, _join_run), (CallbacksMP.ON_CLEANUP, _leave_run)):
        clone.remove_callbacks_with_key(event, KEY)
        clone.add_callback_with_key(event, KEY, callback)
    if "attention" in settings:
        take_over(clone.model_options["transformer_options"])
    return clone


def _join_run(patcher: ModelPatcher, _: Tensor, model_options: Options) -> None:
    """A guider runs its second model with the first one's wrappers, so that model's own nodes get a scope here."""
    options = model_options.setdefault("transformer_options", {})
    running = next(iter(options.get("wrappers", {}).get(WrappersMP.OUTER_SAMPLE, {}).get(KEY, ())), Patches())
    if (patches := patches_of(patcher).over(running)) == running:
        return
    if OWN_SCOPE not in vars(patcher):
        vars(patcher)[OWN_SCOPE] = Scope(patches)
    if KEY not in options.get("wrappers", {}).get(WrappersMP.APPLY_MODEL, {}):
        add_innermost(options, WrappersMP.APPLY_MODEL, lambda *a, **k: _around_model(None, *a, **k))


def _leave_run(patcher: ModelPatcher) -> None:
    if scope := vars(patcher).pop(OWN_SCOPE, None):
        scope.until_run_ends.close()
        scope.report(None)


def _around_model(guiders: "Scope | None", executor: WrapperExecutor, *args: Any, **conditions: Any) -> Tensor:
    scope = getattr(executor.class_obj.current_patcher, OWN_SCOPE, guiders)
    if guiders is not None and scope is not guiders:
        guiders.shares_its_steps = True
    if scope is None:
        return executor(*args, **conditions)
    return with_room(scope.around_model, executor, *args, **conditions)


class Scope:
    """One sampling run. A dual guider has two models in it, and ComfyUI's multi-GPU sampling one for each card."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._actions = [*filter(None, (patches.compile and patches.compile.fp16_accumulation, patches.guard))]
        self._bypassed: set[BaseModel] = set()  # A wrapper calls their network by itself, past any later wrapper.
        self._guarded: set[BaseModel] = set()
        self._may_begin_again = self._only_comfyui_samples = False
        self.models: dict[BaseModel, Supervised] = {}
        self.until_run_ends = contextlib.ExitStack()
        self.is_training = self.shares_its_steps = False
        self._thread, self._steps_of_a_call = threading.get_ident(), 0
        self._steps, self._calls = 0, collections.Counter[BaseModel]()

    def report(self, error: BaseException | None) -> None:
        self._release()
        with notices.speaking_for(self._patches.nodes):
            kinds = [kind for kind in ("attention", "compile") if getattr(self._patches, kind)]
            if self._steps and len(self.models) == 1 and not self.shares_its_steps:
                ((model, supervised),) = self.models.items()
                supervised.calls_in_a_step = max(1, round(self._calls[model] / self._steps))
            publish(kinds, list(self.models.values()), self.is_training, error)
        self.models.clear()
        self._calls.clear()

    def around_sampler(self, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Any:
        if not (self._patches.attention or self._patches.compile):
            return executor(*args, **kwargs)
        with notices.optional("scanning a step's output while the next one runs"):
            guider, _, extra, *_ = args
            self._only_comfyui_samples = only_comfyui_samples(guider, executor.class_obj, extra["model_options"])
            # Each prompt of a schedule or an area is a call of its own.
            prompts = max(len(conds or ()) for conds in guider.conds.values())
            self._steps_of_a_call = (len(args[1]) - 1) // prompts if 0 < prompts <= MOST_CAPTURES // 2 else 0
        self._steps += len(args[1]) - 1
        # The sigmas and the options. No sampler writes to the noise or the latent, which inpainting reads at each step.
        saved, self._may_begin_again = SavedInputs(args[1:3]), True
        try:
            samples = executor(*args, **kwargs)
            for supervised in self.models.values():
                supervised.supervisor.read_last_scan()
            return samples
        except BeginAgain as reason:
            notices.log.info("SagePatch: %s, so sampling begins again.", str(reason))
        finally:
            self._may_begin_again = False
            self._release()
        for supervised in self.models.values():
            supervised.supervisor.rewind()
        # A model whose parts are suspected stays without them. The others start afresh, and wait for each scan.
        self.models = {model: each for model, each in self.models.items() if each.supervisor.suspects}
        saved.restore()
        self._calls.clear()
        return executor(*args, **kwargs)

    def _release(self) -> None:
        with contextlib.suppress(RuntimeError):  # A GPU that has crashed.
            for supervised in self.models.values():
                supervised.supervisor.release()

    def around_model(self, executor: WrapperExecutor, *args: Any, **conditions: Any) -> Tensor:
        model, supervised = executor.class_obj, self.models.get(executor.class_obj)
        self._calls[model] += 1
        with contextlib.ExitStack() as stack:
            if self._actions and model not in self._guarded:
                self._guarded.add(model)
                guard.watch(model, self.until_run_ends)
            check_failed = bool(supervised and supervised.compile and supervised.compile.check_failed)
            for action in self._actions:
                stack.enter_context(guard.guarded(action, check_failed))
            self.is_training |= torch.is_grad_enabled()
            if torch.is_grad_enabled() or not (self._patches.attention or self._patches.compile):
                return executor(*args, **conditions)
            if supervised and not supervised.supervisor.has_work:
                return executor(*args, **conditions)
            if args[0].is_cuda and host_pins_memory():
                args = (args[0], *map(pinned, args[1:]))
                conditions = {name: pinned(condition) for name, condition in conditions.items()}
            stack.enter_context(notices.speaking_for(self._patches.nodes))  # Each device has a thread of its own.
            stack.enter_context(recorder_known())
            return self._with_supervisor(executor, args, conditions)

    def _with_supervisor(self, executor: WrapperExecutor, args: tuple[Any, ...], conditions: dict[str, Any]) -> Tensor:
        """It stands around the network, whose output says more than the denoised latent, and inside any step cache."""
        model, device = executor.class_obj, args[0].device
        network, given = model.diffusion_model, options_in(args, conditions)

        def supervised(forward: Callable[..., Any], /, *inputs: Any, **named: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # Another compile node has put itself around us.
                return forward(*inputs, **named)
            call = HostCall(forward, inputs, named, device, model, options_in(inputs, named), conditions)
            with outside_any_recording():
                return self.models[model].supervisor.call(call) if model in self.models else self._first_call(call)

        if has_wrappers(given, WrappersMP.DIFFUSION_MODEL) and _runs_wrappers(network) and model not in self._bypassed:
            add_innermost(options := dict(given), WrappersMP.DIFFUSION_MODEL, supervised)
            output = executor(*(options if x is given else x for x in args), **conditions)
            if model not in self.models:
                self._bypassed.add(model)
            return output

        def around_forward(own: Callable[..., Any], /, *inputs: Any, **named: Any) -> Any:
            swap = vars(network), vars(network).get("forward"), own
            vars(network)["forward"] = own  # It is looked up at each attempt, since a part may wrap it.
            try:
                return supervised(lambda *a, **k: network.forward(*a, **k), *inputs, **named)
            finally:
                put_back([swap])

        with wrapped_forwards({network: around_forward}):
            return executor(*args, **conditions)

    def _first_call(self, call: HostCall) -> Any:
        patches, record, others = self._patches, None, Others()
        supervised = self.models[call.model] = Supervised(call.model, Supervisor([]))
        with notices.optional("speeding this model up"):
            if patches.attention:
                supervised.attention = AttentionPart(patches.attention, call)
            if patches.compile:
                with notices.optional("Compile Model"):
                    supervised.compile = CompilePart(patches.compile.options, call)
            # Going through SDXL's modules takes as long as a step, so it is spared where the verdict keeps no part.
            found = self._record(call, supervised)
            if any(found.may_keep(part.name) for part in supervised.parts):
                is_inside_wrappers = isinstance(call.forward, WrapperExecutor)
                others = others_inside(call.model.diffusion_model, call.options, not is_inside_wrappers)
                if failed := [part for part in supervised.parts if not _prepared(part, others)]:
                    vars(supervised).update(dict.fromkeys(part.name for part in failed))
                    found = self._record(call, supervised)
            record = found
        if record is None or not supervised.parts:
            supervised.attention = supervised.compile = None
            return supervised.supervisor.call(call)
        # With a thread for each card, one card's capture would make the others' waits raise.
        replays = supervised.compile and patches.replayed and threading.get_ident() == self._thread
        replay = Replay(ReplayedModel(call.model, call.device)) if replays and can_capture(call.device) else None
        supervisor = supervised.supervisor = Supervisor(supervised.parts, others.names, patches.timed, replay)
        if others.can_be_left_out:
            supervisor.judge_alone(without_others(call), record)
        steps = self._steps_of_a_call
        return supervisor.first_call(call, record, self._may_begin_again, self._only_comfyui_samples, steps)

    def _record(self, call: HostCall, supervised: Supervised) -> Record:
        measuring = self._patches.timed, self._patches.replayed and can_capture(call.device)
        subject = call.subject(), [part.subject(call.device) for part in supervised.parts], measuring

        def works(name: str) -> bool:
            if name == REPLAY:
                return ReplayedModel(call.model, call.device).obstacle(call) is None
            return supervised.attention is not None and supervised.attention.works(name)

        supervised.size = call.latent_size()
        return Record(call.device, subject, works, supervised.size)


def _prepared(part: AttentionPart | CompilePart, others: Others) -> bool:
    with notices.optional(TITLES[part.name]):
        part.prepare(others)
        return True
    return False


def _runs_wrappers(network: torch.nn.Module) -> bool:
    """Some models ignore the wrappers that a step cache adds, and LTX-2 leaves them to its base class."""
    for forward in filter(None, (vars(owner).get("forward") for owner in (network, *type(network).__mro__))):
        names = getattr(getattr(forward, "__code__", None), "co_names", ())
        if "DIFFUSION_MODEL" in names or not {"super", "forward"} <= set(names):
            return "DIFFUSION_MODEL" in names
    return False
