"""Loads the compiler on a thread of its own, while the host is still reading weights."""

import contextlib
import functools
import importlib
import threading

# In order. The workers go first, since they take longest: until they are up, kernels compile one at a time.
STEPS = (
    ("torch._inductor.async_compile", "maybe_warm_pool"),
    ("torch._inductor.compile_fx", None),
    ("torch._inductor.codecache", "torch_key"),
    ("triton.runtime.cache", "triton_key"),
)


def _load() -> None:
    for module_name, function in STEPS:
        with contextlib.suppress(Exception):  # All are private. What fails here is met again, and told, in its place.
            module = importlib.import_module(module_name)
            if function:
                getattr(module, function)()


_loader = threading.Thread(target=_load, name="sagepatch-warm-up", daemon=True)


@functools.cache
def begin() -> None:
    importlib.import_module("torch._dynamo")  # Any custom op imports it, and two threads must not do so at once.
    _loader.start()


def wait() -> None:
    """Call it before compiling."""
    if _loader.is_alive():
        _loader.join()
