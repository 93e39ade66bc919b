"""The life of a patch: state for one sampling run, and a context around each model call in it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from comfy.samplers import CFGGuider
from torch import Tensor

from .editor import notices
from .pinned_conditioning import host_pins_memory, pinned

Options = dict[str, Any]


@dataclass
class ModelArguments:
    """One call of `apply_model`."""

    model: BaseModel  # Looked up at each call: a multi-GPU clone shares the wrappers, not the modules.
    sigma: Tensor
    options: Options  # This call's own copy of transformer_options.
    conditions: dict[str, Any]


class Scope:
    """Made anew for each run. A later patch with the same key replaces an earlier one."""

    def __deepcopy__(self, memo: object) -> "Scope":
        """It lies in the run's options, which other nodes may copy, and there must be one for the run."""
        return self

    @contextlib.contextmanager
    def around_run(self, model: BaseModel) -> Iterator[None]:
        yield

    def around_model_call(self, arguments: ModelArguments, proceed: Callable[[], Tensor]) -> Tensor:
        raise NotImplementedError

    def after_last_step(self, model: BaseModel, samples: Tensor) -> None:
        """Still inside `around_run`."""


def wrappers_for(key: str, new_scope: Callable[[], Scope], node: str | None = None) -> dict[str, Callable[..., Any]]:
    """`node` shows the scope's reports. They come from here, since a cached node does not run again."""

    def outer_sample(executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Any:
        guider: CFGGuider = executor.class_obj
        scope = new_scope()
        # The guider's options are a copy made for this run, and reach every device's thread.
        guider.model_options["transformer_options"][key] = scope
        model = guider.model_patcher.model
        with notices.speaking_for(_kind(key), node), scope.around_run(model):
            samples = executor(*args, **kwargs)
            scope.after_last_step(model, samples)
            return samples

    def apply_model(
        executor: WrapperExecutor,
        x: Tensor,
        t: Tensor,
        c_concat: Tensor | None,
        c_crossattn: Tensor | None,
        control: Any,
        transformer_options: Options,
        **conditions: Any,
    ) -> Tensor:
        options = dict(transformer_options)
        # Taken out, so that no compiled block meets an object that is new in every run.
        scope = options.pop(key, None) or new_scope()
        if x.is_cuda and host_pins_memory():
            c_concat, c_crossattn = pinned(c_concat), pinned(c_crossattn)
            conditions = {name: pinned(condition) for name, condition in conditions.items()}

        def proceed() -> Tensor:
            # Models pop from the lists in `control`, and a call may be repeated.
            fresh_control = (
                {name: list(outputs) for name, outputs in control.items()} if _is_lists(control) else control
            )
            return executor(x, t, c_concat, c_crossattn, fresh_control, options, **conditions)

        with notices.speaking_for(_kind(key), node):  # Again, as each device has a thread of its own.
            return scope.around_model_call(ModelArguments(executor.class_obj, t, options, conditions), proceed)

    return {WrappersMP.OUTER_SAMPLE: outer_sample, WrappersMP.APPLY_MODEL: apply_model}


def _kind(key: str) -> str:
    return key.removeprefix("sagepatch.")


def _is_lists(control: Any) -> bool:
    return isinstance(control, dict) and all(isinstance(outputs, list) for outputs in control.values())


def patched_clone(model: ModelPatcher, key: str, new_scope: Callable[[], Scope]) -> ModelPatcher:
    clone, node = model.clone(), notices.executing_node()
    notices.patched(_kind(key), node)
    for kind, wrapper in wrappers_for(key, new_scope, node).items():
        clone.remove_wrappers_with_key(kind, key)
        clone.add_wrapper_with_key(kind, key, wrapper)
    return clone
