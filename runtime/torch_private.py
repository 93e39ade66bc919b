"""The private names of torch's that the pack uses. A name that has moved costs the one feature that needs it."""

import pkgutil
from typing import Any

import torch

NAMES = {
    "lookup_backend": "torch._dynamo:lookup_backend",
    "maybe_mark_dynamic": "torch._dynamo:maybe_mark_dynamic",
    "DynamoError": "torch._dynamo.exc:TorchDynamoException",
    "Unsupported": "torch._dynamo.exc:Unsupported",
    "RestartAnalysis": "torch._dynamo.exc:RestartAnalysis",
    "SkipFrame": "torch._dynamo.exc:SkipFrame",
    "cache_entries": "torch._dynamo.eval_frame:_debug_get_cache_entry_list",
    "inductor_config": "torch._inductor.config",
    "CustomGraphPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "default_cache_dir": "torch._inductor.runtime.cache_dir_utils:default_cache_dir",
    "clear_caches": f"torch._inductor.utils:clear_{'inductor_' if torch.__version__ < '2.8' else ''}caches",
    "clear_cublas_workspaces": "torch._C:_cuda_clearCublasWorkspaces",
    "InductorKernel": "torch._inductor.runtime.triton_heuristics:CachingAutotuner",
    "global_hooks": "torch.nn.modules.module:_global_forward_hooks",
    "global_pre_hooks": "torch.nn.modules.module:_global_forward_pre_hooks",
}

MODULE_CONTENTS = ("_modules", "_buffers", "_forward_hooks", "_forward_pre_hooks")  # Among a module's attributes.

# These have public forms, which are too slow for every attention call or import the whole compiler.
current_gpu = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)
untraced = getattr(torch, "_disable_dynamo", torch.compiler.disable)


class MovedError(RuntimeError):
    def __init__(self, name: str) -> None:
        super().__init__(f"torch {torch.__version__} has no {name}")


def private(name: str) -> Any:
    try:
        return pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError) as error:
        raise MovedError(NAMES[name].replace(":", ".")) from error


def global_hooks() -> list[Any]:
    """The forward hooks that every module runs."""
    return [*private("global_pre_hooks").values(), *private("global_hooks").values()]


def hooks_of(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def is_compiled(module: torch.nn.Module) -> bool:
    """Has somebody passed it to `torch.compile`?"""
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None
