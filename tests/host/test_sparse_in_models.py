"""Sparse attention inside ComfyUI's models."""

import pytest

from sagepatch.attention.sparsity import thinning
from support.host import compiled, kept, patched, ran_compiled, with_override

LARGE = {"steps": 1, "latent": (16, 1, 64, 64)}  # 1,024 tokens.


@pytest.fixture
def considered(monkeypatch):
    """The tokens and the exact ends of each self-attention call for which `auto` weighs sparse attention."""
    seen = set()

    def never(call, request, dense, milliseconds, ends, report):
        if call.queries == call.keys:
            seen.add((call.keys, ends))

    monkeypatch.setattr(thinning, "worth_trying", never)
    return seen


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("wan", {(112, 0)}),
        ("flux", {(120, 20)}),
        ("sd15", {(100, 0)}),
        ("hunyuan-video", {(118, 20), (20, 20)}),
        ("h3", {(134, 36)}),  # Text and sound.
        ("ltx-2", {(98, 0), (6, 6)}),  # Its sound has calls of its own.
        ("krea-2", {(120, 20), (20, 20), (2, 2)}),
        ("z-image", {(160, 60), (128, 28), (32, 32)}),  # Padded.
    ],
)
def test_all_tokens_but_the_pictures_are_exact(small, considered, name, expected):
    small(name).sample(patched(small(name).model, "auto", precision="fast"), steps=1)
    assert considered == expected


def test_auto_stays_dense_in_exact_steps_and_blocks_and_beside_comfyuis_sparse_node(wan, considered):
    def hands_down(dense, *args, **named):
        return dense(*args, **named)

    hands_down.__module__ = "comfy_extras.nodes_sparse_attention"
    for model, inputs in (
        (wan.model, {"precision": "balanced"}),
        (wan.model, {"precision": "fast", "exact_blocks": "0-2"}),
        (with_override(wan.model, hands_down), {"precision": "fast"}),
    ):
        assert wan.sample(patched(model, "auto", **inputs), steps=1).attention["calls"] and not considered


def test_under_compile_model_with_exact_blocks(wan, graphs):
    model = compiled(patched(wan.model, "triton_sparse", precision="fast", exact_blocks="1-2"))
    sampled = wan.sample(model, **LARGE)
    assert ran_compiled(sampled) and sampled.attention["calls"]["triton_sparse"] == 1
    assert sampled.attention["sparse"]["calls"] == 1 and "Sparse attention skipped" in sampled.log
    wan.assert_matches_stock(sampled, 0.01, **LARGE)


def test_the_launch_flag_can_ask_for_it(wan, take_over, considered):
    take_over("auto,fast")
    wan.sample(kept(wan.model), steps=1)
    assert considered
