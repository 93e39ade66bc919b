"""The xfuser adapter in one process: xfuser's options, and what it says when xfuser has changed."""

import importlib.metadata
import sys

import pytest
import torch
from torch import distributed

from engines.bare_xfuser import import_layer
from sagepatch.attention import BadInputError, recording
from sagepatch.attention.engines import xfuser
from sagepatch.attention.engines.versions import EngineError
from support.planted import Planted
from support.tensors import bound, error, qkv


@pytest.fixture(scope="module")
def layer():
    """Makes xfuser's layer, for a kernel's name."""
    module = import_layer()
    from yunchang import set_seq_parallel_pg

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        set_seq_parallel_pg(1, 1, 0, 1)
    yield lambda kernel="TORCH_FLASH", **options: module.xFuserLongContextAttention(
        attn_type=module.AttnType[kernel], **options
    )
    distributed.destroy_process_group()


@pytest.mark.parametrize("kernel", ["TORCH_FLASH", "FA3", "SAGE_FP8"])
def test_any_kernel_is_replaced_and_without_a_ring_no_lse_is_needed(layer, plant, kernel):
    q, k, v = qkv(70, 70)
    with xfuser.installed(plant(Planted(lse=False)).name), recording() as report:
        out = layer(kernel)(None, q, k, v, softmax_scale=0.3, causal=True)
    assert report.calls_by_backend() == {"planted": 1}
    assert error(out, q, k, v, scale=0.3, causal=True) < bound("native")


@pytest.mark.parametrize(
    ("built", "called", "words"),
    [
        ({}, {"dropout_p": 0.1}, "dropout_p"),
        ({}, {"window_size": (4, 4)}, "window_size"),
        ({}, {"causal": True}, "causal attention"),
        ({"kernel": "FA3", "q_descale": torch.ones(2)}, {}, "q_descale"),
        ({"kernel": "SPARSE_SAGE"}, {}, "SPARSE_SAGE"),
    ],
)
def test_no_option_is_dropped(layer, built, called, words):
    with xfuser.installed("native"), pytest.raises(BadInputError, match=words):
        layer(**built)(None, *qkv(), **called)


@pytest.mark.parametrize(
    ("module", "name", "replacement", "package"),
    [
        (xfuser.RING, "select_flash_attn_impl", None, "xfuser"),
        (xfuser.RING, "xdit_ring_flash_attn_forward", lambda: None, "xfuser"),
        (xfuser.EXCHANGE, "all_to_all_4D", lambda input, group: None, "yunchang"),
        ("yunchang.globals", "PROCESS_GROUP", object(), "yunchang"),
    ],
)
def test_a_moved_private_api_is_named(layer, monkeypatch, module, name, replacement, package):
    xfuser.check("TORCH_FLASH")
    monkeypatch.setattr(sys.modules[module], name, replacement)
    if replacement is None:
        monkeypatch.delattr(sys.modules[module], name)
    with pytest.raises(EngineError, match=f"cannot work with {package} .* {package}=="):
        xfuser.check("TORCH_FLASH")


def test_the_versions_called_tested_are_the_ones_under_test():
    assert all(importlib.metadata.version(package) in tested for package, tested in (xfuser.XFUSER, xfuser.YUNCHANG))
