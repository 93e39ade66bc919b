"""The compiler settings, applied around each model call.

Set in a node, they would last for that prompt only: newer torch keeps them in context variables.
"""

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from ..runtime import torch_private
from ..runtime.held import HeldGlobal, held_attribute

DYNAMO, INDUCTOR = "torch._dynamo.config", "torch._inductor.config"
Settings = Mapping[tuple[str, str], Any]

# The functions that a cached graph may call, each with its version. A graph with any other is traced again after each
# restart. `sdpa_kernel`, which ComfyUI calls, leaves these two with its choices spelt out; `fusible` adds ours.
CACHEABLE = {"torch.nn.attention._sdpa_kernel": "1", "torch.nn.attention._backend_from_string": "1"}
# Inductor otherwise keeps an fp16 sum in fp32, where a model's own `nan_to_num` finds nothing to repair,
# and the store then makes it infinite.
EMULATION: Settings = {(INDUCTOR, "emulate_precision_casts"): True}
# Without any of these a graph could be wrong, so nothing is compiled.
ESSENTIAL: Settings = {
    **EMULATION,
    # Otherwise a hook that another node puts on one block's layer is ignored.
    (DYNAMO, "skip_nnmodule_hook_guards"): False,
    # We count recompiles ourselves. At its own limit Dynamo would serve that code from any node's graphs from then on,
    # and those may lack guards.
    (DYNAMO, "recompile_limit"): 10**6,
    (DYNAMO, "accumulated_recompile_limit"): 10**6,
    (DYNAMO, "suppress_errors"): False,  # We fall back ourselves, so that the user is told.
}
SAFE: Settings = {
    **ESSENTIAL,
    # Both choose by timing, so the bits could differ after a restart. Padding also fails on some fp16 models.
    (INDUCTOR, "shape_padding"): False,
    (INDUCTOR, "deterministic"): True,
    (INDUCTOR, "unsafe_marked_cacheable_functions"): CACHEABLE,
    # Otherwise two sizes that happen to be equal are taken for one, and part again at the cost of a graph.
    ("torch.fx.experimental._config", "use_duck_shape"): False,
    # Otherwise each pointwise kernel is compiled twice, and both are timed.
    (INDUCTOR, "triton.autotune_pointwise"): False,
    # A kernel named after all that it fuses can take its file's path past Windows' 260 characters.
    (INDUCTOR, "triton.descriptive_names"): False,
    # On Windows that launcher reads a 64-bit stream handle as 32 bits.
    **({(INDUCTOR, "use_static_cuda_launcher"): False} if sys.platform == "win32" else {}),
}
MODES: Mapping[str, Settings] = {
    "default": {},
    "max-autotune-no-cudagraphs": {
        (INDUCTOR, "max_autotune"): True,
        (INDUCTOR, "triton.autotune_pointwise"): True,
        (INDUCTOR, "coordinate_descent_tuning"): True,
        (INDUCTOR, "deterministic"): False,  # It forbids the timing that this mode is for.
    },
}


def missing(settings: Settings) -> list[str]:
    """Those that this torch lacks."""
    return [f"{module}.{name}" for module, name in settings if _owner(module, name) is None]


def require_compiler() -> None:
    """Raises if this torch lacks a name or a setting that compiling safely needs."""
    for name in torch_private.NAMES.keys() - {"cache_entries", "InductorKernel", "clear_cublas_workspaces"}:
        torch_private.private(name)
    if lacking := missing(ESSENTIAL):
        raise torch_private.MovedError(lacking[0])


@contextlib.contextmanager
def applied(settings: Settings) -> Iterator[None]:
    """Settings that this torch lacks are left out."""
    with contextlib.ExitStack() as stack:
        for key, value in settings.items():
            if (config := _owner(*key)) is None:
                continue
            name = key[1]
            if _config_is_per_thread():
                stack.callback(setattr, config, name, getattr(config, name))
                setattr(config, name, value)
            else:
                held = _held_settings.get(key) or _held_settings.setdefault(key, held_attribute(config, name))
                stack.enter_context(held.held_at(value))
        yield


_held_settings: dict[tuple[str, str], HeldGlobal[object]] = {}


@functools.cache
def _owner(module: str, name: str) -> ModuleType | None:
    try:
        config = importlib.import_module(module)
    except ImportError:
        return None
    return config if hasattr(config, name) else None


@functools.cache
def _config_is_per_thread() -> bool:
    """Asked by trying, with a change that can do no harm."""
    config: Any = importlib.import_module(DYNAMO)
    before = config.verbose
    prober = threading.Thread(target=setattr, args=(config, "verbose", not before))
    prober.start()
    prober.join()
    per_thread, config.verbose = config.verbose == before, before
    return per_thread
