"""Imports xfuser's real sequence-parallel layer on a machine without a GPU."""

import importlib
import importlib.util
import sys
import types
from pathlib import Path
from unittest import mock

# Raylight leaves these out too. They import every diffusers pipeline, or code for NPUs, and the layer uses none.
LEFT_OUT = {
    "xfuser": [],
    "xfuser.envs": [],
    "xfuser.core": [],
    "xfuser.core.distributed": ["get_ring_parallel_world_size"],
    "xfuser.core.cache_manager.cache_manager": ["get_cache_manager"],
    "xfuser.core.long_ctx_attention.ring.ring_npu_flash_attn": ["xdit_ring_npu_flash_attn_func"],
}


def import_layer():
    """Its module."""
    if "xfuser" not in sys.modules:
        site = Path(importlib.util.find_spec("xfuser").origin).parents[1]
        for name, unused in LEFT_OUT.items():
            sys.modules[name] = module = types.ModuleType(name)
            vars(module).update(dict.fromkeys(unused), __path__=[str(site.joinpath(*name.split(".")))])
        import yunchang  # noqa: F401

        with mock.patch("torch.cuda.is_available", return_value=True):  # Otherwise it defines the layer as a dummy.
            importlib.import_module("xfuser.core.long_ctx_attention.ring")
    return sys.modules["xfuser.core.long_ctx_attention.hybrid.attn_layer"]
