"""One sampling run of a model that some other program drives."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from ..report import Report
from ..run import NO_BLOCK, ModelCall, Run, current_model_call


@contextlib.contextmanager
def sampling(model: nn.Module) -> Iterator[Report]:
    """Collects a report, and lets attention tell the model's layers apart.

    A layer is then checked at intervals and stays demoted once it has failed. Outside, every call is checked.
    No model call is ever repeated, since one rank alone would leave the others waiting in a collective.
    """
    run = Run()
    with ModelCall(run).as_current(), model.register_forward_pre_hook(_count_from_the_start):
        yield run.report


def _count_from_the_start(*_: object) -> None:
    # Where the hook itself is compiled the count runs on, so each call is new and is checked.
    if not torch.compiler.is_dynamo_compiling() and (call := current_model_call()) is not None:
        call.enter_block(NO_BLOCK)
