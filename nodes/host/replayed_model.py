"""What replay must know of a model in ComfyUI: where its weights are, and whether the card has room for a graph."""

import contextlib
import functools
import itertools
import operator
import sys
import weakref
from collections.abc import Hashable, Iterable, Iterator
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
FEATURE, NO_ROOM = "replaying steps from a CUDA graph", "leaves the card no room for a CUDA graph"
KINDS = ("weight", "bias")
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
        # Live views of what the modules, their classes and their files hold.
        self._containers: list[Iterable[Any]] = []
        self._contents: list[Any] = []
        self._resident_at: list[int] | None = None

    def obstacle(self, call: HostCall) -> str | None:
        with notices.optional(FEATURE):
            functions = (vars(module).get(f"{kind}_function") for module in self._modules for kind in KINDS)
            if any(functions) or self._model.current_patcher.hook_patches:
                return "has weights that are patched while it samples"
            if any(x.device != self._device for x in self._unpaged_weights()):
                return "is not wholly on the card"
            to_load = sum(max(pager.offset - pager.loaded_size(), 0) for pager in self._pagers)
            needed = to_load + self._activations(call) + self._room_to_capture(call)
            if comfy.model_management.get_free_memory(self._device) < needed:
                return NO_ROOM
            crash = crashes.earlier_crash(_Capture(), self._device)
            return crash and f"gets no CUDA graph: {crash}"
        return "cannot be looked into on this ComfyUI"

    def weights_key(self) -> Hashable | None:
        with notices.optional(FEATURE):
            weights = self._unpaged_weights()
            if (addresses := [x.data_ptr() for x in weights]) != self._resident_at:
                if any(x.device != self._device for x in weights):
                    return None
                self._resident_at = addresses
            signatures = tuple(map(_signature, self._pagers))
            return None if None in signatures else (tuple(addresses), signatures)
        return None

    def has_changed(self) -> bool:
        if self._contents and _are_the_same(self._read_containers(), self._contents):
            return False
        classes = {cls for each in set(map(type, self._modules)) for cls in each.__mro__}
        files = [vars(file) for name, file in list(sys.modules.items()) if name.startswith(("comfy.ldm.", "comfy.ops"))]
        attributes = [vars(module) for module in self._modules]
        held = [
            x
            for each in attributes
            for name, x in each.items()
            if name not in TORCHS_OWN or name in torch_private.MODULE_CONTENTS
        ]
        self._containers = [each.values() for each in (*attributes[1:], *map(vars, classes), *files)]
        self._containers += [x.values() if isinstance(x, dict) else x for x in held if isinstance(x, dict | list)]
        self._contents = self._read_containers()
        return True

    @contextlib.contextmanager
    def capturing(self, call: HostCall) -> Iterator[None]:
        def is_short() -> bool:
            return torch.cuda.mem_get_info(self._device)[0] < self._room_to_capture(call)

        if is_short():
            comfy.model_management.soft_empty_cache()
            if is_short():
                raise FailedCheck(NO_ROOM)
        with crashes.watched(_Capture(), self._device):
            yield

    def _activations(self, call: HostCall) -> float:
        return self._model.memory_required(next(tensors_in(call.args)).shape)

    def _room_to_capture(self, call: HostCall) -> float:
        return (
            ACTIVATION_COPIES * self._activations(call) + SPARE_BYTES + comfy.model_management.extra_reserved_memory()
        )

    def _read_containers(self) -> list[Any]:
        network = self._model.diffusion_model
        forward = getattr(network.forward, "func", getattr(network.forward, "__func__", network.forward))  # Unbound.
        contents = [forward, *torch_private.global_hooks(), *(x for n, x in vars(network).items() if n != "forward")]
        return [*contents, *itertools.chain.from_iterable(self._containers)]

    def _unpaged_weights(self) -> list[torch.Tensor]:
        return [x for each in self._unpaged for x in each.values() if x is not None]

    @functools.cached_property
    def _modules(self) -> list[nn.Module]:
        return list(self._model.diffusion_model.modules())

    @functools.cached_property
    def _unpaged(self) -> list[dict[str, Any]]:
        unpaged = (module for module in self._modules if "_v" not in vars(module))
        return list(filter(None, map(torch_private.parameters_of, unpaged)))

    @functools.cached_property
    def _pagers(self) -> list[Any]:
        return list(dict.fromkeys(vars(module)["_v"][0] for module in self._modules if "_v" in vars(module)))


def _are_the_same(contents: list[Any], earlier: list[Any]) -> bool:
    return len(contents) == len(earlier) and all(map(operator.is_, contents, earlier))


def _signature(pager: Any) -> bytes | None:
    """Changes when any page is evicted. Only asked of pages that are all on the card, since asking fetches them."""
    if pager.loaded_size() < pager.offset or (signature := pager.fault(pager.base_addr, pager.offset)) is None:
        return None
    pager.unpin(pager.base_addr, pager.offset)
    return bytes(signature)
