"""Turns the compiler's exceptions into a cause and a cure."""

from ..runtime.errors import describe, is_out_of_memory
from ..runtime.torch_private import private
from .cache import CompileCache

AT_THE_LIMIT = "it reached the limit of recompiles; set `shapes` to `auto`, or restart ComfyUI with fewer patches"
EVER_NEW_GRAPHS = "something that it reads keeps changing, and each change needs a new graph; no action is needed"
EVER_NEW_CODE = "another node replaces its code again and again; no action is needed"
NO_ROOM = "there was too little video memory to compile and check it; use a smaller size, or close other programs"
UNWRITABLE = ("No space left", "not enough space", "quota exceeded", "Read-only file system", "Permission denied")


def is_request_to_dynamo(error: Exception) -> bool:
    """Inductor asks by an exception for a frame to be traced again, or to be left alone."""
    return isinstance(error, private("RestartAnalysis") | private("SkipFrame"))


def cause_and_cure(error: Exception, cache: CompileCache, otherwise: str = "the compiler failed") -> str:
    text = f"{type(error).__name__} {error}"
    if is_out_of_memory(error):
        return NO_ROOM
    if any(words in text for words in UNWRITABLE):
        return f"{cache.place()} is full or cannot be written to; make room there, or move the cache, and restart"
    if "InvalidCxxCompiler" in text or "is not found" in text:
        return "no C++ compiler was found, which compiling for the CPU needs; install one"
    if "TritonMissing" in text or "Python.h" in text:
        return "Triton is missing or cannot compile; install the Triton that matches your torch"
    if isinstance(error, private("Unsupported")):
        return f"it cannot be traced in one piece ({describe(error)}); turn `fullgraph` off"
    if cache.looks_damaged(error):
        return f"its cache looks damaged ({describe(error)}); close ComfyUI and delete {cache.place()}"
    return f"{otherwise} ({describe(error)}); a newer torch may cure that"
