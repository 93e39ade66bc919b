"""What this package raises. Every message names the cause and the cure."""

import torch

OUT_OF_MEMORY, NOT_FINITE = "ran out of memory", "gave NaN or infinity"


class BadInputError(ValueError):
    """The arguments do not describe an attention call."""


class BackendUnavailableError(RuntimeError):
    """The backend that was asked for by name cannot run on this machine."""


class FailedCheck(Exception):
    """A result is not fit for use. The message follows the name of whatever made it, as in "gave NaN"."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error).lower()


def is_gpu_fault(error: BaseException) -> bool:
    """True for the CUDA errors after which this process cannot use the GPU again."""
    faults = ("illegal memory access", "illegal instruction", "misaligned address", "unspecified launch failure")
    return any(fault in str(error).lower() for fault in faults)


def describe(error: BaseException) -> str:
    error = getattr(error, "inner_exception", error)  # The compiler wraps what it meets.
    first_line = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {first_line[:200]}".removesuffix(": ")


def as_fault(error: BaseException) -> str:
    """What a kernel or a part did, in words that follow its name."""
    if isinstance(error, FailedCheck):
        return str(error)
    return OUT_OF_MEMORY if is_out_of_memory(error) else f"raised {describe(error)}"
