"""Every architecture matches stock through the real host, with our quantised kernel serving its calls."""

from types import SimpleNamespace

import pytest
import torch

from support.host import compiled, patched, ran_compiled

TOLERANCE = 0.004
PADDED_TEXT = {"attention_mask": (torch.arange(20) < 13).long()[None]}
CONDITIONS = {
    "sd15": {},
    "sd3": {},
    "flux": {},
    "wan": {},
    "wan-i2v": {"clip_vision_output": SimpleNamespace(penultimate_hidden_states=torch.randn(1, 257, 1280))},
    "qwen-image": PADDED_TEXT,
    "z-image": {},
    "hunyuan-video": PADDED_TEXT,
    "ltx": {**PADDED_TEXT, "frame_rate": 25},
    "h3": {},
    "ltx-2": {},
    "krea-2": {},
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_matches_stock(small, name):
    fixture, options = small(name), {"conditions": CONDITIONS[name]}
    sampled = fixture.sample(patched(fixture.model), **options)
    fixture.assert_matches_stock(sampled, TOLERANCE, **options)
    exact = [entry["shape"] for entry in sampled.attention["shapes"] if entry["kernel"].startswith("native")]
    assert sampled.attention["calls"]["triton_int8"] > 0
    if name == "hunyuan-video" and torch.cuda.is_available():
        # Its text refiner hides whole rows with the most negative float. There we agree with SDPA on the CPU but
        # not on a GPU, so the check hands those layers to torch.
        assert exact == ["1x20x20x2 float32 d128 full-mask-float32"]
    else:
        assert exact == (["1x112x257x2 float32 d128"] if name == "wan-i2v" else []) and not sampled.attention["redone"]
    assert any("mask" in entry["shape"] for entry in sampled.attention["shapes"]) == (
        "attention_mask" in options["conditions"]
    )


@pytest.mark.parametrize("name", [*CONDITIONS, "pixart"])
def test_blocks_are_found_and_compile_in_one_piece(small, graphs, name):
    fixture, options = small(name), {"conditions": CONDITIONS.get(name)}
    sampled = fixture.sample(compiled(patched(fixture.model, "native"), fullgraph=True), **options)
    assert ran_compiled(sampled) and sampled.error_against(fixture.sample(**options)) < 1e-4
    assert len(graphs) == {"flux": 2, "sd3": 2, "z-image": 3, "hunyuan-video": 3, "krea-2": 3}.get(name, 1)
