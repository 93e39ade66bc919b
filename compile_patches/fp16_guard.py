"""fp16 accumulation in matrix products: one flag for the whole process, which anyone may set at any time."""

import contextlib

import torch

from ..runtime.held import HeldGlobal

_FLAG = "allow_fp16_accumulation"
_accumulation = HeldGlobal[bool](
    lambda: getattr(torch.backends.cuda.matmul, _FLAG), lambda on: setattr(torch.backends.cuda.matmul, _FLAG, on)
)


def accumulation_is_on() -> bool:
    """Also while another guarded call is holding it off."""
    return _accumulation.unheld_value()


def accumulation_off() -> contextlib.AbstractContextManager[None]:
    return _accumulation.held_at(False)
