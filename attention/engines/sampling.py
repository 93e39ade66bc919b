"""One sampling run of a model that some other program drives."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from ...runtime.current import current, with_current
from ..report import Report
from ..run import Run


@contextlib.contextmanager
def sampling(model: nn.Module) -> Iterator[Report]:
    """Collects a report, and lets attention tell the model's layers apart.

    A layer is then checked at intervals and stays demoted once it has failed. Outside, every call is checked.
    """
    run = Run()
    with with_current(attention=run), model.register_forward_pre_hook(_count_from_the_start):
        yield run.report


def _count_from_the_start(*_: object) -> None:
    # Where the hook itself is compiled no layer is told from another, and each call is checked.
    if not torch.compiler.is_dynamo_compiling() and current.attention is not None:
        current.attention.begin_model_call()
