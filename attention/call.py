"""One attention call, in the one layout (NHD) that the package uses inside."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .sparsity.budgets import Budgets

Result = tuple[Tensor, Tensor | None]


@dataclass(init=False)
class Call:
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None  # Four axes, each 1 or as in (batch, heads, queries, keys).
    scale: float
    causal: bool
    wants_lse: bool
    # A one-element int32 tensor. A backend that declares `sets_alarm` writes 1 there on non-finite output.
    alarm: Tensor | None

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        scale: float | None,
        causal: bool = False,
        wants_lse: bool = False,
        alarm: Tensor | None = None,
    ) -> None:
        self.q, self.k, self.v, self.causal, self.wants_lse, self.alarm = q, k, v, causal, wants_lse, alarm
        self.device = q.device
        self.budgets: Budgets | None = None  # A site's, for sparse attention.
        self.batch, self.queries, self.heads, self.head_dim = q.shape
        _, self.keys, self.kv_heads, _ = k.shape
        self.group = self.heads // self.kv_heads  # Query heads per key head.
        self.mask = mask if mask is None or mask.ndim == 4 else mask[(None,) * (4 - mask.ndim)]
        self.scale = max(self.head_dim, 1) ** -0.5 if scale is None else scale

    @property
    def operations(self) -> int:
        return 4 * self.q.numel() * self.keys

    @property
    def mask_kind(self) -> str:
        """A mask of kind "keys" is the same for every query that a key head serves."""
        if self.mask is None:
            return "none"
        return "keys" if self.mask.shape[2] == 1 and (self.mask.shape[1] == 1 or self.group == 1) else "full"

    @property
    def features(self) -> str:
        """All that a kernel may be built differently for, sizes aside."""
        words = [str(self.q.dtype).removeprefix("torch."), f"d{self.head_dim}"]
        if self.v.shape[3] != self.head_dim:
            words.append(f"v{self.v.shape[3]}")
        if self.mask is not None:
            words.append(f"{self.mask_kind}-mask-{str(self.mask.dtype).removeprefix('torch.')}")
        words += ["causal"] * self.causal + ["gqa"] * (self.group > 1) + ["lse"] * self.wants_lse
        return " ".join(words)

    @property
    def label(self) -> str:
        return f"{self.batch}x{self.queries}x{self.keys}x{self.heads} {self.features}"

    def empty_result(self) -> Result:
        out = self.q.new_empty((self.batch, self.queries, self.heads, self.v.shape[3]))
        if not self.wants_lse:
            return out, None
        return out, self.q.new_empty((self.batch, self.heads, self.queries), dtype=torch.float32)

    def head_groups(self, count: int) -> Iterator[tuple[slice, "Call"]]:
        """At most `count` calls on views, each with the query heads that it covers."""
        size = math.ceil(self.kv_heads / count)
        for start in range(0, self.kv_heads, size):
            kv_heads, heads = slice(start, start + size), slice(start * self.group, (start + size) * self.group)
            q, k, v = self.q[:, :, heads], self.k[:, :, kv_heads], self.v[:, :, kv_heads]
            yield heads, replace(self, q=q, k=k, v=v, mask=self._mask_part(1, heads))

    def batch_part(self, entries: slice) -> "Call":
        return replace(self, q=self.q[entries], k=self.k[entries], v=self.v[entries], mask=self._mask_part(0, entries))

    def first_queries(self, count: int) -> "Call":
        return replace(self, q=self.q[:, :count], mask=self._mask_part(2, slice(count)))

    def query_rows(self, rows: Tensor) -> "Call":
        """The call for those rows alone. A causal triangle becomes part of its mask."""
        mask = self._mask_part(2, rows)
        if self.causal:
            mask = with_causal_triangle(mask, rows, self.keys)
        return Call(self.q[:, rows], self.k, self.v, mask, self.scale)

    def _mask_part(self, axis: int, index: slice | Tensor) -> Tensor | None:
        if self.mask is None or self.mask.shape[axis] == 1:
            return self.mask
        return self.mask[(slice(None),) * axis + (index,)]


def with_causal_triangle(mask: Tensor | None, rows: Tensor, keys: int) -> Tensor:
    visible = (torch.arange(keys, device=rows.device) <= rows[:, None])[None, None]
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -torch.inf)
