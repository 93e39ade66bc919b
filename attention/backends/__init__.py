"""Every backend, by its public name. Workflows store these names, so none may go."""

from .base import Backend
from .flash import Flash2, Flash3, Flash4
from .hub import Flash3Hub, SageBlackwellHub, SageHub
from .kitchen import Kitchen
from .native import Native
from .sage import ENTRIES, Sage
from .sage3 import Sage3
from .triton_kernels import IntegerValues, TritonKernels
from .triton_sparse import TritonSparse

NATIVE, SPARSE = Native(), TritonSparse()
BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        NATIVE,
        TritonKernels(fp8=False),
        TritonKernels(fp8=True),
        IntegerValues(),
        SPARSE,
        Sage(),
        *ENTRIES,
        Sage3(),
        Flash2(),
        Flash3(),
        Flash4(),
        Kitchen(),
        SageHub(),
        SageBlackwellHub(),
        Flash3Hub(),
    )
}
