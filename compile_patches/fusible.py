"""A kernel that the compiler cannot see into, with a formula that it can fuse with its neighbours."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .config import CACHEABLE

Function = Callable[..., Any]


def fusible(kernel: Function) -> Callable[[Function], Function]:
    """Decorates the formula. Both take a tensor first.

    Real tensors go to the kernel. So a new graph's check compares the two, and needs no more memory than stock.
    """

    def decorate(formula: Function) -> Function:
        @functools.wraps(formula)
        def either(x: Tensor, *arguments: Any) -> Any:
            return (kernel if type(x) in (Tensor, torch.nn.Parameter) else formula)(x, *arguments)

        source = Path(inspect.getfile(formula)).read_bytes()
        CACHEABLE[f"{formula.__module__}.{formula.__name__}"] = hashlib.sha256(source).hexdigest()
        return torch.compiler.allow_in_graph(either)

    return decorate
