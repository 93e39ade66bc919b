"""Dynamic VRAM without a GPU. ComfyUI's own code fetches, patches and rounds; pages, streams and buffers are ours."""

import contextlib
import functools
from types import SimpleNamespace

import comfy.memory_management
import comfy.model_management
import comfy.ops
import comfy.pinned_memory
import comfy_aimdo.torch
import torch
from comfy.model_patcher import LowVramPatch
from comfy.weight_adapter.lora import LoRAAdapter

from sagepatch.compile_patches.blocks import find_blocks, is_linear
from sagepatch.nodes.host import block_weights

CARD = torch.device("cpu", 0)  # Unequal to the device of any weight, so ComfyUI pages to it.


class Memory:
    def __init__(self, size):
        self.bytes = torch.zeros(size, dtype=torch.uint8)
        self.fits, self.generation, self.pins, self.faults = True, 0, 0, 0

    def fault(self, *_):
        self.pins += self.fits
        self.faults += 1
        return bytes([self.generation]) if self.fits else None

    def unpin(self, *_):
        self.pins -= 1

    def get(self, size, offset):
        return self, offset, size


class Stream:
    as_context = staticmethod(contextlib.nullcontext)

    def __init__(self):
        self.buffer = Memory(2**24)

    def wait_stream(self, _):
        pass


class Pager:
    """Pages the layers in a fixture's blocks. `fits` takes a layer's number."""

    def __init__(self, monkeypatch, fixture, fits=lambda number: True):
        comfy.model_management.load_models_gpu([fixture.model])
        self._model = fixture.model
        self.blocks = find_blocks(fixture.model.model.diffusion_model)
        modules = [module for block in self.blocks for module in block.modules()]
        self.layers = [m for m in modules if hasattr(m, "comfy_cast_weights") and m.weight is not None]
        for number, layer in enumerate(self.layers):
            size = comfy.memory_management.vram_aligned_size([layer.weight, layer.bias])
            layer._v, layer._v_signature = (Memory(size), 0, size), None
            layer._v[0].fits, layer.seed_key, layer.comfy_cast_weights = fits(number), str(number), True
        self._patch(monkeypatch)

    def _patch(self, monkeypatch):
        management, cast = comfy.model_management, comfy.ops.cast_bias_weight
        streams = [Stream(), Stream()]

        def cast_to_the_card(layer, input=None, dtype=None, device=None, *args, **kwargs):
            return cast(layer, input, dtype, CARD if hasattr(layer, "_v") else device, *args, **kwargs)

        for owner, name, value in (
            (comfy.ops, "cast_bias_weight", cast_to_the_card),
            (comfy.ops, "args", SimpleNamespace(**{**vars(comfy.ops.args), "fast_disk": True})),
            (block_weights, "fetcher_is_comfyuis", lambda: True),
            (management, "is_device_cpu", lambda device: device == torch.device("cpu")),
            (management, "get_offload_stream", lambda _: streams.reverse() or streams[0]),
            (management, "get_aimdo_cast_buffer", lambda stream, _: stream.buffer),
            (management, "load_models_gpu", lambda *_, **__: None),
            (comfy.pinned_memory, "get_pin", lambda *_, **__: None),
            (comfy.pinned_memory, "pin_memory", lambda *_, **__: None),
            (comfy_aimdo.torch, "aimdo_to_tensor", lambda place, _: place[0].bytes[place[1] : place[1] + place[2]]),
        ):
            monkeypatch.setattr(owner, name, value)

    def set_lora(self, strength):
        """On every linear layer. 0 removes it."""
        generator = torch.Generator().manual_seed(2)
        for layer in filter(is_linear, self.layers):
            up, down = (torch.randn(n, 4, generator=generator) for n in (layer.out_features, layer.in_features))
            lora = LoRAAdapter(set(), (up * 0.2, down.T * layer.in_features**-0.5, None, None, None, None))
            patch = LowVramPatch("weight", {"weight": [(strength, lora, 1.0, None, None)]})
            layer.weight_lowvram_function, layer._v_signature = patch if strength else None, None

    def evict(self):
        for layer in self.layers:
            layer._v[0].generation += 1
            layer._v[0].bytes.fill_(0x55)

    def prefetch_each_block(self):
        """As LTX-2 and MiniMax H3 have ComfyUI do, around each call of a block."""

        def around(block, given, more):
            layers = [layer for layer in block.modules() if hasattr(layer, "_v")]
            comfy.ops.cast_modules_with_vbar(layers, None, CARD, None, True)
            out = more["original_block"](given)
            for layer in layers:
                if vars(layer).pop("_prefetch")["signature"] is not None:
                    layer._v[0].unpin()
            return out

        for number, block in enumerate(self.blocks):
            self._model.set_model_patch_replace(functools.partial(around, block), "dit", "double_block", number)

    def is_at_rest(self):
        return not any(layer._v[0].pins or hasattr(layer, "_prefetch") for layer in self.layers)
