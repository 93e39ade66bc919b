"""How far a call may be from exact attention."""

import enum

import torch

from ..runtime.errors import BadInputError


class Precision(enum.IntEnum):
    """A user's limit, and a backend's grade: a limit admits every grade up to itself."""

    exact = 0
    high = 1
    balanced = 2
    fast = 3

    @classmethod
    def named(cls, name: str) -> "Precision":
        if name not in cls.__members__:
            raise BadInputError(f"Unknown precision {name!r}. Use one of: {', '.join(cls.__members__)}.")
        return cls[name]

    def bound(self, dtype: torch.dtype) -> float:
        """The largest relative error allowed in any head."""
        if self is Precision.exact:
            return {torch.bfloat16: 1e-2, torch.float16: 2e-3}.get(dtype, 1e-3)
        return {Precision.high: 0.02, Precision.balanced: 0.05, Precision.fast: 0.20}[self]
