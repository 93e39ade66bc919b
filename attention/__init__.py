"""Fast attention that is chosen by measuring and checked against exact attention. Knows torch, not ComfyUI."""

from ..runtime.errors import BackendUnavailableError, BadInputError
from .op import attend
from .run import recording

__all__ = ["BackendUnavailableError", "BadInputError", "attend", "recording"]
