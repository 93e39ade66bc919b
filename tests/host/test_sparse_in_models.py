"""Sparse attention inside ComfyUI's models."""

import pytest

from sagepatch.attention.sparsity.thinning import exact_ends
from sagepatch.runtime.current import current
from support.architectures import SMALL
from support.host import Fixture, compiled, patched, ran_compiled, with_override
from support.planted import Planted


def watching(seen):
    def watch(out, *_):
        seen.append((current.attention.tries_sparse, current.attention.picture_tokens))
        return out

    return watch
