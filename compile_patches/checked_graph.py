"""Checks a new graph against its own traced operations, at its first call.

Both are dry runs: attention keeps no state, and an opaque layer is replaced by a formula. So nobody's Python runs twice
and no weight is paged. The copies wait in the CPU's memory, so the check needs about the video memory of the block.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..runtime.current import current, one_off, with_current
from ..runtime.errors import is_gpu_fault
from ..runtime.saved_inputs import SavedInputs
from ..runtime.tensors import are_equal, distance, on_host

Graph = Callable[..., Any]
# Rounding stays under 1%; the known miscompilations are at 100%.
TOLERANCE = 0.03
# A product that rounds its input to 8 bits turns any difference before it into one of its own size: 4% for fp8.
QUANTISED_TOLERANCE = 0.1
QUANTISED = (torch.int8, torch.float8_e4m3fn)
UNWRITTEN = (torch.empty, torch.empty_like, torch.empty_strided, "new_empty", "new_empty_strided")


class CheckedGraph:
    """Until it has passed, a graph is checked at each call, and its traced operations serve."""

    def __init__(self, compiled: Graph, traced: Graph) -> None:
        self._compiled, self._traced = compiled, traced
        self._chosen: Graph | None = None

    def run(self, *inputs: Any) -> Any:
        if self._chosen is None:
            current.block_call.check_cancelled()
            with one_off(), with_current(dry_run=True):
                self._check(inputs)
        return (self._chosen or self._traced)(*inputs)

    def _check(self, inputs: tuple[Any, ...]) -> None:
        """What a graph writes to its inputs is a result too, and may be its only one."""
        weights = {id(x): x.dtype for x in current.block_call.weights()}
        tolerance = QUANTISED_TOLERANCE if any(weights.get(id(x)) in QUANTISED for x in inputs) else TOLERANCE
        saved = SavedInputs([x for x in inputs if id(x) not in weights], on_host=True)
        try:
            expected = on_host(self._traced(*inputs))
            expected += [copy if are_equal(x, copy) else x.to("cpu", copy=True) for x, copy in saved.tensors]
            if saved.drew_random_numbers():  # Inductor would draw others.
                self._chosen = self._traced
                return
            saved.restore()
            off = distance([self._compiled(*inputs), [x for x, _ in saved.tensors]], expected)
            if off <= tolerance:
                self._chosen = self._compiled
            else:
                current.block_call.failed_check(f"is {off:.0%} off" if off < math.inf else "holds NaN or infinity")
        except Exception as error:  # An error of the model's own comes again from the traced operations.
            if is_gpu_fault(error):
                raise
            current.block_call.could_not_check(error)
        finally:
            saved.restore()


def zero_new_buffers(module: torch.fx.GraphModule) -> None:
    """A graph may end in the buffer for a kernel that cannot be traced. Its leftovers would fail the comparison."""
    graph = module.graph
    if buffers := [node for node in graph.nodes if node.op.startswith("call_") and node.target in UNWRITTEN]:
        for buffer in buffers:
            with graph.inserting_after(buffer):
                graph.call_method("zero_", (buffer,))
        module.recompile()
