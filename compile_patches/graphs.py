"""One kind of block and its compiled graphs: compiled on demand, compared with eager, and given up if need be."""

import contextlib
import logging
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..runtime.errors import is_out_of_memory
from . import config, failures
from .block_call import BlockCall, Observer, Shapes
from .checked_graph import Graph, NewGraph, checked_once, zero_new_buffers
from .comparison import mismatch
from .forwards import Forward
from .paging import MOST_COMPARISONS, were_paged
from .saved_arguments import SavedArguments

RANDOM = "it draws random numbers, and would draw others if compiled; no action is needed"
NO_ROOM = "there was too little video memory to check it; use a smaller size, and restart ComfyUI to try again"
_NOTHING: contextlib.AbstractContextManager[object] = contextlib.nullcontext()


class CompileOptions(NamedTuple):
    scope: str = "blocks"
    shapes: str = "auto"
    mode: str = "default"
    fullgraph: bool = False


def _entry(function: Forward, bound: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
    return function(*bound, *args, **kwargs)


def _unbound(forward: Forward) -> tuple[Forward, tuple[Any, ...]]:
    """Older torch guards a bound method by its identity, and would compile for each block and call."""
    return (forward.__func__, (forward.__self__,)) if isinstance(forward, types.MethodType) else (forward, ())


class _RunningBlock(NamedTuple):
    kind: "BlockKind"
    call: BlockCall
    observer: Observer
    saved: bool  # Its arguments are, so it may compile and be made again.
    unchecked: list[NewGraph]  # Those that it has run.

    def compares_whole_block(self) -> bool:
        return self.saved and not self.call.patched

    def stamps(self) -> list[object]:
        return self.call.stamps()

    def rehearsal(self) -> contextlib.AbstractContextManager[object]:
        return self.observer.rehearsal()

    def retry(self) -> contextlib.AbstractContextManager[object]:
        return self.observer.retry()

    def failed_check(self, difference: str) -> None:
        self.observer.report.check_failed = True
        self.kind.give_up(f"its compiled result {difference}; a newer torch may cure that")

    def ran_out_of_memory(self) -> None:
        self.kind.give_up(NO_ROOM)

    def gives_up_after(self, error: Exception) -> bool:
        if self.observer.cache.rebuild_after(error):
            return False
        self.kind.give_up(failures.failure_in_running(error))
        return True


class _PerThread(threading.local):
    compile_graph: Callable[[torch.fx.GraphModule, list[Any]], Graph]
    block: _RunningBlock

    @contextlib.contextmanager
    def holding(self, **values: object) -> Iterator[None]:
        """Only for the call: these reach the model and its activations, which could then never be freed."""
        outer = dict(vars(self))
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).clear()
            vars(self).update(outer)


_caller = _PerThread()


def _backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    return _caller.compile_graph(graph, inputs)


def _by_inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)


def _running_block() -> _RunningBlock:
    """A graph outlives its run, so it asks for the call that runs it."""
    return _caller.block


def _is_not_about_a_block(record: logging.LogRecord) -> bool:
    """Turns Dynamo's warning into a fallback, which has a plain message of its own."""
    block = vars(_caller).get("block")
    if block is None or (cause := failures.logged_failure(record)) is None:
        return True
    block.kind.give_up(cause)
    return False


failures.DYNAMOS_LOG.addFilter(_is_not_about_a_block)


class _UnforeseenGraph(BaseException):
    """Leaves the compiler before anything has run, so that the inputs can be kept for the comparison."""


class _WeightsMoved(Exception):
    """The two results of a comparison differ, but weights were paged between them."""


def _tracing_from_the_start(code: types.CodeType) -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().f_code is code


class BlockKind:
    """Blocks of one class and one set of weight shapes.

    Dynamo keeps graphs, their limit and its memory of changing sizes on the code object, so each kind has its own.
    """

    def __init__(self, name: str, unique_name: str, options: CompileOptions) -> None:
        self.name, self._in_one_graph = name, options.fullgraph
        self._fallback: str | None = None
        self._check_is_due = False
        self._unsaved_compiles = 0  # Dynamo has no limit in those calls.
        self._shapes_seen: dict[Shapes, None] = {}
        self._code = _entry.__code__.replace(co_name=unique_name)
        self._compiled = torch.compile(
            types.FunctionType(self._code, globals()),
            backend=_backend,
            dynamic={"auto": None, "static": False, "dynamic": True}[options.shapes],
            fullgraph=options.fullgraph,
        )

    def call(self, call: BlockCall, first_of_run: bool, observer: Observer) -> Any:
        if cause := self._fallback:
            output = call.eagerly()
        else:
            shapes = call.shapes()
            self._check_is_due &= not first_of_run  # Its graph may never run again.
            try:
                if first_of_run or self._check_is_due or shapes not in self._shapes_seen:
                    with observer.irregular():
                        output, cause = self._try_repeatably(call, shapes, observer)
                else:
                    output, cause = self._try_compiled(call, shapes, None, observer)
            except _UnforeseenGraph:
                return self.call(call, True, observer)
        if cause is None:
            observer.report.compiled_calls += 1
        else:
            self._fallback = cause
            observer.count_uncompiled(self.name, cause)
        return output

    def _try_repeatably(
        self, call: BlockCall, shapes: Shapes, observer: Observer, comparisons_left: int = MOST_COMPARISONS
    ) -> tuple[Any, str | None]:
        """A call that may compile. Its arguments are saved, so that it can be compared and begun again."""
        kept, repeating, retrying, had_room = None, observer.rehearsal(), observer.retry(), True
        try:
            kept = SavedArguments(call.args, call.kwargs)
            return self._try_compiled(call, shapes, kept, observer, may_repeat=comparisons_left > 1)
        except _WeightsMoved:
            pass
        except Exception as error:
            # Once the arguments are saved a patch may have run, and it must not run twice.
            if not is_out_of_memory(error) or (kept is not None and call.patched):
                raise
            had_room = False
        # Outside the handlers, since a traceback holds the tensors of the attempt.
        if kept is not None:
            kept.rewind()
        del kept
        if had_room:
            with repeating:
                return self._try_repeatably(call, shapes, observer, comparisons_left - 1)
        with retrying:
            return call.eagerly(), NO_ROOM

    def _try_compiled(
        self, call: BlockCall, shapes: Shapes, kept: SavedArguments | None, observer: Observer, may_repeat: bool = False
    ) -> tuple[Any, str | None]:
        """A sound output, and the reason to stop compiling if there is one. Compiles only with saved arguments."""
        comparing, stamps = (_NOTHING, []) if kept is None else (observer.rehearsal(), call.stamps())
        block = _RunningBlock(self, call, observer, kept is not None, [])
        try:
            output = self._run_compiled(block, shapes)
        except Exception as error:
            cause = failures.compiler_failure(error)
            if cause is None and (kept is None or is_out_of_memory(error)):
                raise
            if kept is None and not self._in_one_graph:  # The block may have added to its inputs already.
                self._fallback = cause
                raise RuntimeError(
                    f"Compile Model had to stop in the middle of {self.name} ({failures.first_line(error)}). "
                    "Queue the prompt again; that block will run uncompiled."
                ) from error
            if observer.cache.rebuild_after(error):
                return self._try_repeatably(call.again(kept), shapes, observer)
            # An error of the model's own comes again from the eager call, and is not blamed on the compiler.
            output = call.again(kept).eagerly()
            return output, cause or failures.failure_in_running(error)
        self._shapes_seen[shapes] = None
        if not block.unchecked or call.patched:
            return output, self._fallback
        if kept is None:
            self._check_is_due = True
            return output, self._fallback
        drew = kept.generators.drawn_from()
        with comparing:
            expected = call.again(kept).eagerly()
        if drew and kept.generators.drawn_from():  # Only the second draw is surely not the compiler's own.
            return expected, RANDOM
        difference = mismatch(output, expected)
        if difference and may_repeat and were_paged(stamps, call.stamps()):
            raise _WeightsMoved
        if difference:
            block.failed_check(difference)
            return expected, self._fallback
        self._check_is_due = False
        for graph in block.unchecked:
            graph.checked = True
        return output, self._fallback

    def give_up(self, cause: str) -> None:
        self._fallback = cause

    def _run_compiled(self, block: _RunningBlock, shapes: Shapes) -> Any:
        call, observer = block.call, block.observer
        report, started, compiling = observer.report, time.perf_counter(), False

        def compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Graph:
            nonlocal compiling
            # After a graph break the inputs may have changed already. The whole block is compared at the next call.
            if not block.saved and _tracing_from_the_start(self._code):
                raise _UnforeseenGraph
            if not compiling:
                report.reasons.append(self._reason(shapes))
                observer.compiling(self, report.reasons[-1])
            compiling = True
            built = self._built(graph, inputs, block)
            report.graphs += 1
            return built

        args, kwargs = call.simplify(call.args, call.kwargs)
        settings = config.RAISING if block.saved else config.FINISHING
        try:
            with _caller.holding(compile_graph=compile_graph, block=block), config.applied(settings):
                return self._compiled(*_unbound(call.forward), *args, **kwargs)
        finally:
            if compiling:
                report.seconds += time.perf_counter() - started
            if compiling and not block.saved:
                self._unsaved_compiles += 1
                if self._unsaved_compiles >= config.SAFE[config.DYNAMO, "recompile_limit"]:
                    self._fallback = self._fallback or failures.AT_THE_LIMIT

    def _built(self, graph: torch.fx.GraphModule, inputs: list[Any], block: _RunningBlock) -> Graph:
        if block.call.patched:
            zero_new_buffers(graph)
        try:
            compiled = _by_inductor(graph, inputs)
        except Exception as error:
            can_begin_again = block.compares_whole_block() or _tracing_from_the_start(self._code)
            if can_begin_again or failures.is_request_to_dynamo(error):
                raise
            # After a graph break a patch may have run, or unsaved inputs have changed. So this call is finished.
            if block.observer.cache.rebuild_after(error):
                return self._built(graph, inputs, block)
            self._fallback = failures.cause_and_cure(error)
            return graph.forward
        if block.call.patched:
            return checked_once(compiled, graph.forward, _running_block)
        return NewGraph(compiled, graph.forward, _running_block).run

    def _reason(self, shapes: Shapes) -> str:
        if not self._shapes_seen:
            return "first use"
        if shapes in self._shapes_seen:
            return "the workflow's patches or the loaded weights changed"
        if all(seen[0][:1] != shapes[0][:1] for seen in self._shapes_seen if seen and shapes):
            return "new batch size"
        return "new resolution or prompt length"
