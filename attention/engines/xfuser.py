"""Our attention inside xfuser's sequence-parallel layer, for layers that another program has built.

Such a layer looks its kernel up at every call, for ring and Ulysses alike, and outside any compiled graph.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed

from ...runtime.errors import BadInputError
from ..op import attend
from .versions import Engine

XFUSER = Engine("xfuser", ("0.4.5", "0.7.0"))  # Raylight 1.5.1 itself does not start with the later one.
YUNCHANG = Engine("yunchang", ("0.6.4",))
RING, EXCHANGE = "xfuser.core.long_ctx_attention.ring.ring_flash_attn", "yunchang.comm.all_to_all"
# The value with which xfuser says that an option is off. For any other option that is None.
OFF = {"dropout_p": 0, "window_size": (-1, -1), "softcap": 0, "return_softmax": False}


def check(kernel_name: str) -> None:
    """Raises unless `installed` will work on layers that were built with this member of yunchang's AttnType."""
    _parts()
    _check_kernel(kernel_name)


@contextlib.contextmanager
def installed(backend: str = "auto", precision: str = "balanced") -> Iterator[None]:
    """Every xfuser layer in this process uses our attention while the context lasts."""
    their_choice, exchange, groups = _parts()

    def choose(kernel: Any, stage: str = "fwd-only", attn_processor: object = None) -> Callable[..., Any]:
        _check_kernel(kernel.name)
        return functools.partial(_attention, backend, precision, distributed.get_world_size(groups.RING_PG) > 1)

    ring_module, exchange_module = vars(sys.modules[RING]), vars(sys.modules[EXCHANGE])
    ring_module["select_flash_attn_impl"] = choose
    exchange_module["all_to_all_4D"] = functools.partial(_checked_exchange, exchange)
    try:
        yield
    finally:
        ring_module["select_flash_attn_impl"], exchange_module["all_to_all_4D"] = their_choice, exchange


def _parts() -> tuple[Callable[..., Any], Callable[..., Tensor], Any]:
    # Were the name merely left over in the module, replacing it would do nothing.
    if "select_flash_attn_impl" not in XFUSER.part(RING, "xdit_ring_flash_attn_forward.__code__.co_names"):
        raise XFUSER.unfit("its ring no longer looks up its kernel with select_flash_attn_impl")
    YUNCHANG.part("yunchang.globals", "PROCESS_GROUP.RING_PG")
    return (
        XFUSER.part(RING, "select_flash_attn_impl"),
        YUNCHANG.part(EXCHANGE, "all_to_all_4D", ("input", "scatter_idx", "gather_idx", "group")),
        YUNCHANG.part("yunchang.globals", "PROCESS_GROUP"),
    )


def _check_kernel(name: str) -> None:
    if name == "SPARSE_SAGE":
        raise BadInputError(
            "With SPARSE_SAGE, xfuser keeps only the last GPU's part of a ring instead of merging them all. "
            "Set XFuser_attention to TORCH_FLASH; SagePatch replaces that kernel."
        )


def _checked_exchange(
    exchange: Callable[..., Tensor], input: Tensor, scatter_idx: int, gather_idx: int, group: Any, **options: Any
) -> Tensor:
    if scatter_idx == 2 and input.shape[2] % (degree := distributed.get_world_size(group)):
        raise BadInputError(
            f"ulysses_degree={degree} does not divide the model's {input.shape[2]} heads. "
            "Choose a degree that does, or use ring_degree instead."
        )
    return exchange(input, scatter_idx, gather_idx, group, **options)


def _attention(
    backend: str,
    precision: str,
    ring: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    unmet = [name for name, value in options.items() if value is not None and (name not in OFF or value != OFF[name])]
    if causal and q.shape[1] != k.shape[1]:  # xfuser means a triangle anchored bottom-right, and we top-left.
        unmet.append("causal attention over more keys than queries")
    if unmet:
        raise BadInputError(f"SagePatch attention cannot honour {', '.join(unmet)}. Turn it off for this model.")
    result = attend(q, k, v, "NHD", None, softmax_scale, causal, backend, precision, return_lse=ring)
    if isinstance(result, tuple):
        return result
    # Without a ring xfuser only passes the LSE along, and not asking for one admits faster kernels. NaN, so that a
    # merge could not go unnoticed.
    return result, q.new_full((1, 1, 1), torch.nan, dtype=torch.float32).expand(q.shape[0], q.shape[2], q.shape[1])
