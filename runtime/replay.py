"""Replays a run's model calls from CUDA graphs, for a model whose GPU would otherwise wait for Python.

A graph serves the calls that differ only in the values of tensors on the GPU, and ends with its run.
"""

import contextlib
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .cuda_graph import CudaGraph
from .current import one_off
from .errors import FailedCheck, as_fault, is_gpu_fault
from .parts import Captured, ModelCall, Part, applied
from .tensors import tensors_in
from .timing import Stopwatch

REPLAY = "replay"  # Among the things that a verdict lacked.
MOST_CAPTURES = 6  # In a run. The halves of guidance, and the steps outside start_percent, can each need their own.
LARGEST_ON_HOST = 1024  # Elements of an input on the CPU, whose values become part of a graph.
BY_VALUE = (type(None), int, float, str, torch.Size, torch.dtype, torch.device)
CHANGED = "is changed between steps by another node"
TRIAL_CALLS, TIMED_CALLS = 8, 3


class Model:
    """What only the program that runs the model can tell."""

    verified: set[Hashable]  # The inputs for which a graph of this model has given Python's very bits.

    def obstacle(self, call: Any) -> str | None:
        """What is known to keep it from being replayed, even before its weights are loaded. It follows "the model"."""
        raise NotImplementedError

    def weights_key(self) -> Hashable | None:
        """Changes whenever a weight moves. None unless all are on the GPU, ready for use."""
        raise NotImplementedError

    def has_changed(self) -> bool:
        """Since this was last asked, was an attribute, hook or function replaced? The old ones were kept alive."""
        raise NotImplementedError

    def capturing(self, call: Any) -> contextlib.AbstractContextManager[object]:
        """Surrounds a capture. Raises if there can be none."""
        raise NotImplementedError


class ReplayTimes(NamedTuple):
    ms: float
    capture_ms: float


class Inputs:
    """A call's tensors on its device, and a key for all else about its arguments."""

    def __init__(self, call: ModelCall) -> None:
        self._call, self._places = call, dict[int, int]()
        self.tensors: list[Tensor] = []
        self.objects: list[object] = []  # Known by their identity, so they must outlive the key.
        self.key = self._key_of((call.args, call.kwargs))

    def copied(self) -> tuple[list[Tensor], tuple[Any, ...], dict[str, Any]]:
        """Copies of the tensors, and the arguments with those in their place."""
        copies = {id(x): x.clone() for x in self.tensors}
        if any(copies[id(x)].stride() != x.stride() for x in self.tensors):
            raise FailedCheck("has an input with gaps in its memory")
        args, kwargs = mapped(lambda x: copies.get(id(x), x), (self._call.args, self._call.kwargs))
        return list(copies.values()), args, kwargs

    def _key_of(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind in (tuple, list):
            return kind, *map(self._key_of, value)
        if kind is dict:
            return kind, *value, *map(self._key_of, value.values())
        if kind is Tensor and value.device == self._call.device:
            if self._places.setdefault(id(value), len(self.tensors)) == len(self.tensors):
                self.tensors.append(value)
            return self._places[id(value)], value.shape, value.stride(), value.dtype
        if kind is Tensor and value.is_cpu and value.numel() <= LARGEST_ON_HOST:
            return value.shape, value.dtype, *value.flatten().tolist()
        if isinstance(value, BY_VALUE):
            return kind, value
        self.objects.append(value)
        return id(value)


def mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(mapped(function, item) for item in value)
    if type(value) is dict:
        return {name: mapped(function, item) for name, item in value.items()}
    return function(value) if isinstance(value, Tensor) else value


@dataclass
class Graph:
    launches: CudaGraph
    inputs: list[Tensor]
    output: Any
    parts: list[Captured]

    def run(self, inputs: Sequence[Tensor]) -> Any:
        for ours, theirs in zip(self.inputs, inputs, strict=True):
            ours.copy_(theirs)
        self.launches.replay()
        return mapped(Tensor.clone, self.output)


class Replay:
    """For one model and one run. A call runs in Python once, and the next like it is captured."""

    def __init__(self, model: Model, is_trial: bool = False) -> None:
        self._model, self._is_trial = model, is_trial
        self.calls, self.capture_ms = 0, 0.0
        self.refusal: str | None = None  # Why the rest of the run stays in Python. It follows "the model".
        self._graphs: dict[Hashable, Graph] = {}
        self._seen: dict[Hashable, tuple[Any, list[object]]] = {}  # The form of each output, and its key's objects.
        self._weights: Hashable | None = None
        self._captures, self._has_run = 0, False

    def run(self, call: ModelCall, parts: Sequence[Part]) -> Any:
        if self.refusal:
            with applied(parts, call, self._is_trial):
                return call.forward(*call.args, **call.kwargs)
        if (weights := self._model.weights_key()) != self._weights:
            self.release()
            self._weights = weights
        inputs, has_run, self._has_run = Inputs(call), self._has_run, True
        with contextlib.ExitStack() as stack:
            for part in parts:
                stack.enter_context(part.replaying(call, self._is_trial))
            key = inputs.key, *((part.name, part.graph_key()) for part in parts)
            output = self._launched(inputs, key)
            if self._model.has_changed() and has_run:  # Asked while the GPU works, since it takes milliseconds.
                self._refuse(CHANGED)
            elif output is not None:
                return self._counted(output, key)
        with applied(parts, call, self._is_trial):
            is_capture_due = key in self._seen and key not in self._graphs and not self.refusal
            if (output := self._capture_and_run(call, parts, inputs, key) if is_capture_due else None) is None:
                output = call.forward(*call.args, **call.kwargs)
        if self._model.has_changed():  # A graph would go on reading what a module held when it was captured.
            self.release()
        elif key not in self._seen and weights is not None:
            self._seen[key] = mapped(lambda x: torch.empty_like(x, device="meta"), output), inputs.objects
        return output

    def try_out(self, call: ModelCall, parts: Sequence[Part], restore: Callable[[], None]) -> ReplayTimes | None:
        """Times a call that can be repeated. Its first graph is always compared with Python."""
        trial, times = Replay(self._model, is_trial=True), list[float]()
        self._model.verified.clear()
        try:
            for _ in range(TRIAL_CALLS):
                restore()
                with (stopwatch := Stopwatch(call.device)).running():
                    trial.run(call, parts)
                times += [stopwatch.ms] * (trial.calls > len(times))
                if len(times) == TIMED_CALLS or trial.refusal or trial._weights is None:
                    break
        finally:
            trial.release()
        self.refusal = trial.refusal
        return ReplayTimes(min(times), trial.capture_ms) if times else None

    def is_blocked(self, call: ModelCall) -> bool:
        self.refusal = self.refusal or self._model.obstacle(call)
        return self.refusal is not None

    def release(self) -> None:
        self._seen.clear()
        while self._graphs:
            self._graphs.popitem()[1].launches.release()

    def _launched(self, inputs: Inputs, key: Hashable) -> Any:
        """The output, or None if Python must make the call."""
        graph = self._graphs.get(key)
        if graph is None or any(part.is_due_in_python() for part in graph.parts):
            return None
        return self._unless_refused(lambda: graph.run(inputs.tensors))

    def _counted(self, output: Any, key: Hashable) -> Any:
        if output is not None:
            self.calls += 1
            for part in () if self._is_trial else self._graphs[key].parts:
                part.replayed()
        return output

    def _capture_and_run(self, call: ModelCall, parts: Sequence[Part], inputs: Inputs, key: Hashable) -> Any:
        """The output, or None. The first graph for such inputs is only compared with Python's result."""
        saved, signature = call.saved(), tuple((x.shape, x.dtype) for x in inputs.tensors)
        self._unless_refused(lambda: self._capture(call, parts, inputs, key))
        if key in self._graphs and signature in self._model.verified:
            return self._counted(self._launched(inputs, key), key)
        replayed = self._unless_refused(lambda: self._graphs[key].run(inputs.tensors)) if key in self._graphs else None
        saved.restore()  # The state of the random numbers, which a graph advances too.
        output = call.forward(*call.args, **call.kwargs)
        if replayed is not None and all(map(torch.equal, tensors_in(replayed), tensors_in(output))):
            self._model.verified.add(signature)
        else:
            self._refuse("gave other bits from a CUDA graph")
        return output

    def _capture(self, call: ModelCall, parts: Sequence[Part], inputs: Inputs, key: Hashable) -> None:
        self._captures += 1
        if self._captures > MOST_CAPTURES:
            raise FailedCheck("is called in too many different ways")
        with one_off(), self._model.capturing(call), contextlib.ExitStack() as stack:
            started = time.perf_counter()
            copies, args, kwargs = inputs.copied()
            output = mapped(lambda x: torch.empty_like(x, device=call.device), self._seen[key][0])
            captured = [stack.enter_context(part.capturing()) for part in parts]
            graph = self._graphs[key] = Graph(CudaGraph(call.device), copies, output, captured)

            def work() -> None:
                for ours, theirs in zip(tensors_in(output), tensors_in(call.forward(*args, **kwargs)), strict=True):
                    ours.copy_(theirs)

            graph.launches.capture(work)
            self.capture_ms = (time.perf_counter() - started) * 1000

    def _unless_refused(self, attempt: Callable[[], Any]) -> Any:
        """Python can still make the call, since a graph has touched only copies of the inputs."""
        try:
            return attempt()
        except Exception as error:
            if is_gpu_fault(error):
                raise
            fault = as_fault(error)
        return self._refuse(fault)

    def _refuse(self, why: str) -> None:
        self.refusal = self.refusal or why
        self.release()
