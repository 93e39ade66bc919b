"""What replay must know of a model in ComfyUI: where its weights are, and whether the card has room for a graph."""

import contextlib
import functools
import operator
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import comfy.model_management
import torch
from comfy.cli_args import args as flags
from comfy.model_base import BaseModel
from torch import nn

from ...attention import crashes
from ...attention.backends.base import Backend, nvidia_generation
from ...runtime import replay, torch_private
from ...runtime.errors import FailedCheck
from ...runtime.saved_inputs import TORCHS_OWN
from ...runtime.tensors import tensors_in
from .editor import notices
from .model_call import HostCall

# Short of room, dynamic VRAM would wait for the GPU and evict weights in the middle of a capture.
SPARE_BYTES, ACTIVATION_COPIES = 2**29, 2
_verified = weakref.WeakKeyDictionary[nn.Module, set[Hashable]]()


class _Capture(Backend):
    """Serves no call. It is the name under which a crash in a capture is remembered."""

    name = "replay"

    def build(self) -> str:
        return ""


def can_capture(device: torch.device) -> bool:
    """An older torch may let a graph copy from CPU memory that has been freed."""
    is_supported = nvidia_generation(device) > 0 and torch.__version__ >= "2.11"
    return is_supported and not getattr(flags, "disable_cuda_graphs", False)


class ReplayedModel(replay.Model):
    """For one run."""

    def __init__(self, model: BaseModel, device: torch.device) -> None:
        self._model, self._device = model, device
        self.verified = _verified.setdefault(model.diffusion_model, set())
        self._contents: list[Any] = []
        self._resident_at: list[int] | None = None

    def weights_key(self) -> Hashable | None:
        with notices.optional("replaying steps from a CUDA graph"):
            if self._patches_at_each_call:
                return None
            weights = [x for each in self._unpaged for x in each.values() if x is not None]
            if (addresses := [x.data_ptr() for x in weights]) != self._resident_at:
                if any(x.device != self._device for x in weights):
                    return None
                self._resident_at = addresses
            signatures = tuple(map(_signature, self._pagers))
            return None if None in signatures else (tuple(addresses), signatures)
        return None

    def has_changed(self) -> bool:
        # Our parts put another `forward` in place for each call.
        attributes = [x for module in self._modules for name, x in vars(module).items() if name not in TORCHS_OWN]
        contents = [x for x in attributes if not callable(x)]
        contents += [x for each in contents if type(each) in (list, dict) for x in _items(each)]
        contents += [x for module in self._modules for x in torch_private.buffers_of(module).values()]
        earlier, self._contents = self._contents, contents
        return len(earlier) != len(contents) or not all(map(operator.is_, earlier, contents))

    @contextlib.contextmanager
    def capturing(self, call: HostCall) -> Iterator[None]:
        activations = self._model.memory_required(next(tensors_in(call.args)).shape)
        needed = ACTIVATION_COPIES * activations + SPARE_BYTES + comfy.model_management.extra_reserved_memory()
        if torch.cuda.mem_get_info(self._device)[0] < needed:
            raise FailedCheck("leaves the card no room for a CUDA graph")
        if crash := crashes.earlier_crash(_Capture(), self._device):
            raise FailedCheck(f"gets no CUDA graph: {crash}")
        with crashes.watched(_Capture(), self._device):
            yield

    @functools.cached_property
    def _modules(self) -> list[nn.Module]:
        return list(self._model.diffusion_model.modules())

    @functools.cached_property
    def _patches_at_each_call(self) -> bool:
        functions = (
            vars(module).get(kind) for module in self._modules for kind in ("weight_function", "bias_function")
        )
        return any(functions) or bool(self._model.current_patcher.hook_patches)

    @functools.cached_property
    def _unpaged(self) -> list[dict[str, Any]]:
        unpaged = (module for module in self._modules if "_v" not in vars(module))
        return list(filter(None, map(torch_private.parameters_of, unpaged)))

    @functools.cached_property
    def _pagers(self) -> list[Any]:
        return list(dict.fromkeys(vars(module)["_v"][0] for module in self._modules if "_v" in vars(module)))


def _items(container: list[Any] | dict[Any, Any]) -> Any:
    return container.values() if isinstance(container, dict) else container


def _signature(pager: Any) -> bytes | None:
    """Changes when any page is evicted. Only asked of pages that are all on the card, since asking fetches them."""
    if pager.loaded_size() < pager.offset or (signature := pager.fault(pager.base_addr, pager.offset)) is None:
        return None
    pager.unpin(pager.base_addr, pager.offset)
    return bytes(signature)
