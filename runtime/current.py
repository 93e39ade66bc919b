"""What this thread is doing. It is the pack's only thread-local: ComfyUI samples on one thread for each GPU."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

NO_BLOCK = -1
Context = Callable[[], contextlib.AbstractContextManager[object]]


class Current(threading.local):
    def __init__(self) -> None:
        self.attention: Any = None  # The run that attention calls belong to.
        self.replaces_default = False  # Ours serves the calls of the host's default attention.
        self.takes_over = False  # And those for which a dense kernel of the host's was chosen.
        self.without_flag = False  # A comparison is sampling its reference, which the launch flag leaves alone.
        self.traced_block = NO_BLOCK  # The block's number, while a whole model is traced.
        self.block_call: Any = None  # The compiled block that is running.
        self.hidden_layers: Any = ()  # The slots of its layers that are hidden from the compiler.
        self.dry_run = False  # A new graph is being checked, so our ops must keep no state and call nobody.
        self.pause_recorder: Context = contextlib.nullcontext  # Pauses the host's recording of allocations.
        self.pause_stopwatch: Context = contextlib.nullcontext


current = Current()


@contextlib.contextmanager
def with_current(**values: object) -> Iterator[None]:
    state = vars(current)
    earlier = {name: state[name] for name in values}
    state.update(values)
    try:
        yield
    finally:
        state.update(earlier)


@contextlib.contextmanager
def one_off() -> Iterator[None]:
    """Surrounds work that a steady step does not do: compiling, measuring and checking. Neither pause nests."""
    nothing = contextlib.nullcontext
    with (
        current.pause_recorder(),
        current.pause_stopwatch(),
        with_current(pause_recorder=nothing, pause_stopwatch=nothing),
    ):
        yield
