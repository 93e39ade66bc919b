"""SagePatch: fast, checked attention and safe compilation for ComfyUI.

ComfyUI names a pack after its folder. This file loads itself again under the fixed name
``sagepatch``, so that the custom ops are registered once however the pack was installed.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

WEB_DIRECTORY = "web"
_ROOT = Path(__file__).resolve().parent


def _import(submodule: str) -> ModuleType:
    if "sagepatch" not in sys.modules:
        spec = importlib.util.spec_from_file_location("sagepatch", _ROOT / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules["sagepatch"] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
    return importlib.import_module(f"sagepatch.{submodule}")


def comfy_entrypoint() -> Any:
    return _import("nodes.extension").SagePatchExtension()


if __name__ == "__main__":
    # Python put this folder on the path, where our `nodes` would hide ComfyUI's.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _ROOT]
    sys.exit(_import("cli").main())
