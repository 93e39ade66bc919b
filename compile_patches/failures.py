"""Turns the compiler's exceptions and warnings into a cause and a cure."""

import logging

DYNAMOS_LOG = logging.getLogger("torch._dynamo.convert_frame")
AT_THE_LIMIT = "it reached the limit of recompiles; set `shapes` to `auto`, or restart ComfyUI with fewer patches"


def compiler_failure(error: Exception) -> str | None:
    """None if the error came from running and not from compiling."""
    from torch._dynamo import exc

    if "RecompileLimit" in f"{type(error).__name__} {error}":
        return AT_THE_LIMIT
    return cause_and_cure(error) if isinstance(error, exc.TorchDynamoException) else None


def logged_failure(record: logging.LogRecord) -> str | None:
    """None unless Dynamo warns there that it leaves a function uncompiled."""
    error = record.exc_info[1] if record.exc_info else None
    return cause_and_cure(error) if record.levelno == logging.WARNING and isinstance(error, Exception) else None


def is_request_to_dynamo(error: Exception) -> bool:
    """Inductor asks by an exception for a frame to be traced again, or to be left alone."""
    from torch._dynamo import exc

    return isinstance(error, exc.RestartAnalysis | exc.SkipFrame)


def cause_and_cure(error: Exception) -> str:
    """For an error in compiling."""
    from torch._dynamo import exc

    text = f"{type(error).__name__} {error}"
    if "InvalidCxxCompiler" in text or "is not found" in text:
        return "no C++ compiler was found, which compiling for the CPU needs; install one"
    if "TritonMissing" in text or "Python.h" in text:
        return "Triton is missing or cannot compile; install the Triton that matches your torch"
    if isinstance(error, exc.Unsupported):
        return f"it cannot be traced in one piece ({first_line(error)}); turn `fullgraph` off"
    return f"the compiler failed ({first_line(error)}); a newer torch may cure that"


def failure_in_running(error: Exception) -> str:
    """For an error that the eager code does not raise."""
    return f"its compiled form raised {first_line(error)}; update torch"


def first_line(error: Exception) -> str:
    inner = getattr(error, "inner_exception", error)
    line = str(inner).strip().partition("\n")[0]
    return f"{type(inner).__name__}: {line[:160]}"
