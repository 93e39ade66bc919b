"""Ring and Ulysses with two ranks that share one card. It shows that they are right, and nothing about speed."""

import pytest

from engines.torchrun import RANK_SCRIPT, assert_served, launch, outcomes
from support.tensors import bound

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("ranks")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch(folder, [(2, RANK_SCRIPT, folder, "carried")])
    return folder


@pytest.mark.parametrize("backend", ["triton_fp8", "flash3", "sage"])
@pytest.mark.parametrize(("layout", "calls"), [("ring", 2), ("ulysses", 1)])
def test_two_ranks_match_one_process(folder, layout, calls, backend):
    found = outcomes(folder, 2, f"carried {layout} {backend}")
    if "absent" in found[0]:
        pytest.skip(found[0]["absent"])
    assert_served(found, backend, calls, bound(backend))
