"""The real `kernels` loader, on local folders in the Hub's format."""

import json
import uuid

import pytest
import torch

from sagepatch.attention import BackendUnavailableError, attend, recording
from sagepatch.attention.backends import BACKENDS
from support.host import Fixture, patched
from support.tensors import error, qkv

kernels = pytest.importorskip("kernels")
HUB = ["sage_hub", "sage_blackwell_hub", "flash3_hub"]
SOURCE = """
import torch

def _exact(q, k, v, scale, causal, layout):
    if layout == "NHD":
        return _exact(*(x.transpose(1, 2) for x in (q, k, v)), scale, causal, "HND").transpose(1, 2)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)

def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, **ignored):
    return _exact(q, k, v, sm_scale, is_causal, tensor_layout)

def sageattn3_blackwell(q, k, v, is_causal=False, **ignored):
    return _exact(q, k, v, None, is_causal, "HND")

def flash_attn_func(q, k, v, softmax_scale=None, causal=False):
    return _exact(q, k, v, softmax_scale, causal, "NHD")
"""


def write_kernel(root, backend, variant="torch-cuda"):
    build = root / "build" / variant
    build.mkdir(parents=True)
    (build / "__init__.py").write_text(SOURCE)
    metadata = {
        "name": backend.repository.partition("/")[2],
        "id": f"_fixture_{uuid.uuid4().hex}",
        "version": backend.version,
        "license": "Apache-2.0",
        "python-depends": [],
        "backend": {"type": "cuda"},
    }
    (build / "metadata.json").write_text(json.dumps(metadata))


@pytest.fixture
def loads(fresh_cache, tmp_path, monkeypatch):
    """Every call of the loader. It has an empty cache, and any request of its own fails as it would offline."""
    calls, get_kernel = [], kernels.get_kernel
    monkeypatch.setattr(kernels, "get_kernel", lambda *args, **named: calls.append(named) or get_kernel(*args, **named))
    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path / "hub"))

    def offline(*_, **__):
        raise OSError("The network is unreachable")

    monkeypatch.setattr("socket.getaddrinfo", offline)
    monkeypatch.setattr("socket.socket.connect", offline)
    for name in HUB:
        monkeypatch.setattr(BACKENDS[name], "_loaded", None)
        monkeypatch.setattr(BACKENDS[name], "device_problems", lambda device: [])
    return calls


def assert_serves(name):
    tensors = qkv(keys=256)
    with recording() as report:
        assert error(attend(*tensors, scale=0.1, backend=name, precision="fast"), *tensors, scale=0.1) < 0.01
    assert report.calls_by_backend() == {name: 1}


@pytest.mark.parametrize("name", HUB)
def test_loaded_once_at_a_pinned_version(loads, tmp_path, monkeypatch, name):
    backend = BACKENDS[name]
    write_kernel(tmp_path / "kernel", backend)
    monkeypatch.setenv("LOCAL_KERNELS", f"{backend.repository}={tmp_path / 'kernel'}")
    assert_serves(name)
    assert_serves(name)
    assert loads == [{"version": backend.version, "trust_remote_code": [backend.repository]}]


def test_the_node_loads_it_before_any_model_call(loads, tmp_path, monkeypatch):
    backend, wan = BACKENDS["flash3_hub"], Fixture("wan", torch.float16)
    write_kernel(tmp_path / "kernel", backend)
    monkeypatch.setenv("LOCAL_KERNELS", f"{backend.repository}={tmp_path / 'kernel'}")
    model = patched(wan.model, backend.name)
    assert len(loads) == 1
    sampled = wan.sample(model)
    assert sampled.attention["calls"] == {backend.name: 12} and len(loads) == 1
    wan.assert_matches_stock(sampled, 0.005)


def test_auto_never_loads_remote_code(loads):
    attend(*qkv(keys=256), precision="fast")
    assert not loads


def test_a_cached_kernel_works_offline(loads, tmp_path):
    backend, commit = BACKENDS["sage_hub"], "a" * 40
    repository = tmp_path / "hub" / f"kernels--{backend.repository.replace('/', '--')}"
    write_kernel(repository / "snapshots" / commit, backend)
    (repository / "refs").mkdir()
    (repository / "refs" / f"v{backend.version}").write_text(commit)
    assert_serves("sage_hub")


def test_offline_and_not_cached(loads):
    with pytest.raises(BackendUnavailableError, match="its first use needs the internet"):
        attend(*qkv(), backend="flash3_hub")


def test_no_build_for_this_machine(loads, tmp_path, monkeypatch):
    backend = BACKENDS["flash3_hub"]
    write_kernel(tmp_path / "kernel", backend, "torch21-cxx11-cu118-x86_64-linux")
    monkeypatch.setenv("LOCAL_KERNELS", f"{backend.repository}={tmp_path / 'kernel'}")
    with pytest.raises(BackendUnavailableError) as raised:
        attend(*qkv(), backend="flash3_hub")
    assert f"has no build for this system, GPU and torch {torch.__version__}" in str(raised.value)
