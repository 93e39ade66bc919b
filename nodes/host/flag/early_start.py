"""The part of --use-sage-attention that must happen before ComfyUI imports torch, so it imports none."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from comfy.cli_args import args

SETTING = "SAGEPATCH_LAUNCH_FLAG"
claimed = False  # From before ComfyUI imports torch until the pack loads.
in_effect = False  # From then on.


def claim_flag() -> None:
    """ComfyUI would exit without `sageattention`, and with it would use it unchecked, everywhere."""
    global claimed
    if os.environ.get(SETTING, "").strip().lower() == "off":
        return
    claimed, args.use_sage_attention = True, False
    sys.meta_path.insert(0, _finder)


def stop_shielding() -> None:
    if _finder in sys.meta_path:
        sys.meta_path.remove(_finder)


class _ShieldingFinder(MetaPathFinder):
    """ComfyUI imports `sageattention` at start-up and survives only an ImportError.

    For that one import, any other failure becomes one. Later importers see the real error.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "sageattention" or "comfy.ldm.modules.attention" not in sys.modules:
            return None
        stop_shielding()
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _ShieldingLoader(spec, spec.loader)
        return spec


class _ShieldingLoader(Loader):
    def __init__(self, spec: ModuleSpec, loader: Loader) -> None:
        self._spec, self._loader = spec, loader

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        try:
            self._loader.exec_module(module)
        except Exception as error:
            raise ImportError(str(error)) from error


_finder = _ShieldingFinder()
