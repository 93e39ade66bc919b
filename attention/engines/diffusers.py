"""Our attention as a diffusers backend. diffusers has no public way to add one, so its private API is used here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime.errors import BadInputError
from ..backends import BACKENDS
from ..op import attend
from ..precision import Precision
from ..request import Request, check_choice
from .versions import Engine

DIFFUSERS = Engine("diffusers", ("0.43.0",))
DISPATCH = "diffusers.models.attention_dispatch"
ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


def register(backend: str = "auto", precision: str = "balanced") -> str:
    """Adds a backend with these settings to diffusers, and returns its name for `set_attention_backend`."""
    check_choice("backend", backend, ("auto", *BACKENDS))
    Precision.named(precision)
    names = DIFFUSERS.part(DISPATCH, "AttentionBackendName")
    add = DIFFUSERS.part(
        DISPATCH, "_AttentionBackendRegistry.register", ("backend", "constraints", "supports_context_parallel")
    )
    in_parallel = DIFFUSERS.part(
        DISPATCH, "_templated_context_parallel_attention", (*ARGUMENTS, "return_lse", "forward_op", "backward_op")
    )
    # A name for each setting, so that two models can differ and a compiled graph never goes stale.
    name = "sagepatch" if Request(backend, precision) == Request() else f"sagepatch_{backend}_{precision}"
    if name.upper() not in names.__members__:
        add(_new_member(names, name), supports_context_parallel=True)(_attention(backend, precision, in_parallel))
    return name


def _new_member(names: Any, value: str) -> Any:
    """The registry takes only members of a closed enum."""
    member = str.__new__(names, value)
    member._name_, member._value_ = value.upper(), value
    setattr(names, value.upper(), member)
    names._member_map_[value.upper()] = names._value2member_map_[value] = member
    names._member_names_.append(value.upper())
    return member


def _attention(backend: str, precision: str, in_parallel: Callable[..., Any]) -> Callable[..., Any]:
    def on_this_rank(
        context: object,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None,
        dropout_p: float,
        is_causal: bool,
        scale: float | None,
        enable_gqa: bool,
        return_lse: bool,
        _save_ctx: bool = True,
        _parallel_config: object = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        result = attend(query, key, value, "NHD", attn_mask, scale, is_causal, backend, precision, return_lse)
        return (result[0], result[1].transpose(1, 2)) if return_lse else result

    # The dispatcher drops, without a word, every argument that is not named here.
    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        window_size: tuple[int, int] | None = None,
        _parallel_config: Any = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if dropout_p:
            raise BadInputError("SagePatch attention has no dropout. Call `eval()` on the model.")
        if window_size is not None and tuple(window_size) != (-1, -1):
            raise BadInputError("SagePatch attention has no sliding window. Use another backend for this model.")
        if torch.is_autocast_enabled(query.device.type):  # As SDPA does: norms leave Q and K in fp32 there.
            query, key, value = (x.to(torch.get_autocast_dtype(x.device.type)) for x in (query, key, value))
        if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
            attn_mask = attn_mask[:, None, None]  # diffusers reads two axes as (batch, keys) if they fit.
        if _parallel_config is None:
            return on_this_rank(None, query, key, value, attn_mask, 0.0, is_causal, scale, enable_gqa, return_lse)

        split = _parallel_config.context_parallel_config
        _check_split(split, query, is_causal)
        if attn_mask is not None:
            _check_mask(split, attn_mask, key)
        if split.ulysses_degree > 1 and key.shape[2] != query.shape[2]:  # Ulysses cuts K and V by Q's head count.
            key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], dim=2) for x in (key, value))
        return in_parallel(
            query, key, value, attn_mask, 0.0, False, scale, False, return_lse,
            forward_op=on_this_rank, backward_op=_no_backward, _parallel_config=_parallel_config,
        )  # fmt: skip

    return attention


def _check_split(split: Any, query: Tensor, causal: bool) -> None:
    if causal:
        raise BadInputError("diffusers cannot split causal attention among GPUs. Run this model on one GPU.")
    if query.shape[2] % split.ulysses_degree and not split.ulysses_anything:
        raise BadInputError(
            f"ulysses_degree={split.ulysses_degree} does not divide the model's {query.shape[2]} heads. "
            "Choose a degree that does, use ring_degree instead, or set ulysses_anything=True."
        )


def _check_mask(split: Any, mask: Tensor, key: Tensor) -> None:
    if split.ring_degree > 1:
        raise BadInputError(
            "This model passes an attention mask, and diffusers' ring would apply the same mask to every GPU's keys. "
            "Use ulysses_degree alone, with ring_degree=1."
        )
    _, heads, queries, keys = (1,) * (4 - mask.ndim) + tuple(mask.shape)
    # Models such as Flux split text and image apart, which reorders the keys under a mask for the whole sequence.
    if heads > 1 or queries > 1 or keys not in (1, key.shape[1]):
        raise BadInputError(
            "diffusers' Ulysses honours only a mask over this GPU's own keys, with no axis for heads or queries. "
            "Leave the mask out, or run this model on one GPU."
        )
    # It pads each part of the mask at its end, which shifts the parts after a short one. The first is never short.
    if split.ulysses_anything and split.ulysses_degree > 2 and keys == key.shape[1]:
        raise BadInputError(
            "With ulysses_anything on more than two GPUs, diffusers misaligns a mask that is split unevenly. "
            "Turn ulysses_anything off and choose a size that the GPUs divide, or use two GPUs."
        )


def _no_backward(*arguments: object, **options: object) -> None:
    raise NotImplementedError("SagePatch attention has no backward pass. Call `reset_attention_backend()` to train.")
