import gc
import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).resolve().parent
# With the checkout on the path, our `nodes` would hide ComfyUI's.
sys.path[:] = [str(TESTS), *(entry for entry in sys.path if Path(entry).resolve() != TESTS.parent)]
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# The models are tiny and the tests run side by side, so more threads would only wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
CACHE = os.environ["SAGEPATCH_CACHE"] = tempfile.mkdtemp(prefix="sagepatch-tests-")
# Compiled code goes to the folder of the first process, whose variables the other workers and the servers inherit.
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", os.path.join(CACHE, "inductor"))
os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(CACHE, "triton"))
# Or Inductor tries the compiler on each of the CPU's instruction sets, for 12 s in every new cache folder.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.pop("SAGEPATCH_LAUNCH_FLAG", None)
runpy.run_path(str(TESTS.parent / "__init__.py"))["_import"]("attention")

from sagepatch.attention import selection  # noqa: E402
from sagepatch.attention.backends import BACKENDS  # noqa: E402
from sagepatch.runtime import verdict  # noqa: E402


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all of torch and ComfyUI.
    gc.set_threshold(20_000)  # Tracing makes millions of objects.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


def pytest_unconfigure():
    shutil.rmtree(CACHE, ignore_errors=True)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def fresh_cache(tmp_path, monkeypatch):
    """An empty cache folder, and a process that has learnt nothing."""
    monkeypatch.setenv("SAGEPATCH_CACHE", str(tmp_path / "cache"))
    selection.forget()
    verdict.forget()
    yield tmp_path / "cache"
    selection.forget()


@pytest.fixture
def plant(fresh_cache, monkeypatch):
    """Registers a stand-in backend for one test."""

    def register(backend):
        monkeypatch.setitem(BACKENDS, backend.name, backend)
        return backend

    return register


@pytest.fixture
def only_native(fresh_cache, monkeypatch):
    """Keeps `auto` to torch's kernels and the planted ones, whatever this machine has."""
    for name, backend in BACKENDS.items():
        monkeypatch.setattr(backend, "automatic", name == "native")
