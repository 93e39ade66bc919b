"""Seeded random calls against float64, for every backend that this machine has."""

import pytest

from support.random_calls import check_random_call
from support.tensors import present_backends


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("backend", present_backends())
def test_random_calls(backend, seed):
    check_random_call(backend, seed)
