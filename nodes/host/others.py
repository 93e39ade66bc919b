"""Is other people's code inside the model, and whose? Such code may keep state, so in doubt the answer is yes."""

import dis
import functools
import inspect
import sys
import uuid
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn

from ...runtime import torch_private
from .authors import TRUSTED, author, is_trusted, model_files, origins
from .chosen_attention import OVERRIDE, is_overridden
from .model_call import KEY, HostCall, Options

PLAIN = (type(None), bool, int, float, str, uuid.UUID, torch.device, torch.dtype)
PATCHES = ("patches", "patches_replace")
# Options that hold objects which ComfyUI uses only outside the model.
OUTSIDE = frozenset({"wrappers", "callbacks", "easycache", "context_window"})


class Others(NamedTuple):
    names: tuple[str, ...] = ()
    modules: frozenset[nn.Module] = frozenset()  # Those that run such code by a hook or a replaced method.
    can_be_left_out: bool = False  # It all comes with the call's options.


def others_inside(network: nn.Module, options: Options, with_wrappers: bool) -> Others:
    """`with_wrappers` is false if the caller stands inside the wrappers around the network."""
    names = [f"a hook from {author(hook)}" for hook in torch_private.global_hooks() if not is_trusted(hook)]
    in_class = {cls: _in_class(cls) for cls in dict.fromkeys(map(type, network.modules()))}
    in_module = {module: _in_module(module) or in_class[type(module)] for module in network.modules()}
    names += filter(None, in_module.values())
    files = (name for name in model_files(network) if name.startswith("comfy.ldm."))
    names += [f"code from {author(x)}" for name in files for x in _names_in(name) if _is_code(x) and not is_trusted(x)]
    if with_wrappers and has_wrappers(options, WrappersMP.DIFFUSION_MODEL):
        names.append("another node's wrapper")
    in_options, modules = _in_options(options), frozenset(module for module, name in in_module.items() if name)
    return Others(tuple(dict.fromkeys(names + in_options)), modules, bool(in_options) and not names)


def without_others(call: HostCall) -> HostCall:
    """The same call, less the options that bring other people's code."""
    options = {key: value for key, value in call.options.items() if not _in_options({key: value})}
    args = tuple(options if x is call.options else x for x in call.args)
    kwargs = {name: options if x is call.options else x for name, x in call.kwargs.items()}
    left_out = {key: value for key, value in call.options.items() if key not in options}
    return replace(call, args=args, kwargs=kwargs, options=options, left_out=left_out)


def has_wrappers(options: Options, kind: str) -> bool:
    return any(each for key, each in options.get("wrappers", {}).get(kind, {}).items() if key != KEY)


def only_comfyui_samples(guider: Any, sampler: Any, model_options: Options) -> bool:
    """Could sampling begin again without anybody's code, between the sampler and the model, noticing?"""
    options = model_options["transformer_options"]
    around_the_run = (WrappersMP.OUTER_SAMPLE, WrappersMP.PREPARE_SAMPLING, WrappersMP.SAMPLER_SAMPLE)
    return (
        all(
            _is_plain(value) or key in ("transformer_options", "to_load_options")
            for key, value in model_options.items()
        )
        and not any(has_wrappers(options, kind) for kind in options["wrappers"] if kind not in around_the_run)
        and not _in_options(options)
        and list(options["wrappers"][WrappersMP.SAMPLER_SAMPLE])[-1] == KEY
        and not any(by_key[key] for by_key in options.get("callbacks", {}).values() for key in by_key.keys() - {KEY})
        and not any("control" in cond or "gligen" in cond for conds in guider.conds.values() for cond in conds or ())
        and _is_plain(list(getattr(sampler, "extra_options", {}).values()))
        and all(map(is_trusted, (guider.predict_noise, sampler.sample, getattr(sampler, "sampler_function", sampler))))
    )


def _in_options(options: Options) -> list[str]:
    names = []
    for key, value in options.items():
        if key in PATCHES:
            names += [f"another node's {place}" for place in value or () if value[place]]
        elif key == OVERRIDE:
            names += [f"an attention override from {author(value)}"] * is_overridden(options)
        elif key not in OUTSIDE and not isinstance(value, Tensor) and not _is_plain(value):
            names.append(f"another node's {key}")
    return names


def _in_module(module: nn.Module) -> str | None:
    if torch_private.is_compiled(module):
        return "another compile node"
    for hook in torch_private.hooks_of(module):
        return f"a hook from {author(hook)}"
    for value in vars(module).values():
        if callable(value) and not isinstance(value, type) and not is_trusted(value):
            return f"a method from {author(value)}"
    return None


def _in_class(cls: type) -> str | None:
    """Its methods, and the functions in the files that define it."""
    # A pack's own class for a single layer, such as GGUF's, is only its way to fetch a weight.
    is_layer = issubclass(cls, nn.Linear | nn.modules.conv._ConvNd | nn.LayerNorm | nn.GroupNorm | nn.Embedding)
    for base in cls.__mro__[:-1]:
        beside = _names_in(base.__module__) if base.__module__.startswith("comfy.") and not is_layer else []
        for value in (*vars(base).values(), *beside):
            is_layers_own = is_layer and getattr(value, "__globals__", {}).get("__name__") == base.__module__
            if _is_code(value) and not is_layers_own and not is_trusted(value):
                return f"code from {author(value)}"
    return None


def _is_code(value: Any) -> bool:
    return inspect.isfunction(value) or isinstance(value, functools.partial | functools.partialmethod)


def _names_in(module: str) -> list[Any]:
    """What a file of ComfyUI's holds now, but for what it imports itself: a library can be installed anywhere."""
    # Dynamo leaves its graphs there, under names such as __compiled_fn_1.
    values = (value for name, value in vars(sys.modules[module]).items() if not name.startswith("__"))
    return [
        x for x in values if not inspect.isfunction(x) or origins(x)[0][0].partition(".")[0] not in _imports(module)
    ]


@functools.cache
def _imports(module: str) -> frozenset[str]:
    """The packages, other than the trusted ones, that a file imports as it loads."""
    loader: Any = sys.modules[module].__loader__
    steps = dis.get_instructions(loader.get_code(module))
    return frozenset(step.argval.partition(".")[0] for step in steps if step.opname == "IMPORT_NAME") - TRUSTED


def _is_plain(value: Any) -> bool:
    """An empty dict may be a cache that the model fills."""
    if type(value) in (list, tuple, set, frozenset):
        return all(map(_is_plain, value))
    return isinstance(value, PLAIN) or (type(value) is dict and bool(value) and all(map(_is_plain, value.values())))
