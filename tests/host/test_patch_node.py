import copy

import pytest
import torch
from comfy import model_base, supported_models

from sagepatch.attention import BackendUnavailableError, BadInputError, selection
from sagepatch.compile_patches.blocks import find_blocks
from sagepatch.nodes.host.block_numbers import parse_blocks
from support.architectures import SMALL
from support.host import compiled, patched, ran_compiled, with_override
from support.planted import Planted


def test_only_the_clone_is_patched(wan, plant):
    plant(Planted())
    before = wan.sample()
    assert wan.sample(patched(wan.model, "planted")).attention["calls"] == {"planted": 12}
    after = wan.sample()
    assert torch.equal(before.latent, after.latent) and after.log == ""
    assert not any("forward" in vars(module) for module in wan.model.model.modules())


def test_the_later_of_two_nodes_wins(wan, plant):
    plant(Planted())
    sampled = wan.sample(patched(patched(wan.model), "planted"))
    assert sampled.attention["calls"] == {"planted": 12} and sampled.log.count("SagePatch attention") == 1


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"backend": "sage3", "precision": "fast"}, BackendUnavailableError, "`sage3` cannot run here: .* `auto`"),
        ({"backend": "triton_fp8", "precision": "high"}, BadInputError, "Set precision to `balanced`"),
        ({"layout": "BHND"}, BadInputError, "Unknown layout 'BHND'. Use one of: auto, NHD, HND"),
        ({"start_percent": 0.8, "end_percent": 0.2}, BadInputError, "the start no later than the end"),
        ({"exact_blocks": "1, 3"}, BadInputError, '"3", but this model has 3 blocks. Use 0 to 2'),
    ],
)
def test_bad_input_is_an_error_at_the_node_and_leaves_the_model(wan, inputs, error, message):
    options = copy.deepcopy(wan.model.model_options)
    with pytest.raises(error, match=message):
        patched(wan.model, **inputs)
    assert wan.model.model_options == options and not wan.model.wrappers


@pytest.mark.parametrize(
    "text",
    [
        "0, 1, 38-39",
        " 0;1; 38 - 39, ",
        "39 38 1 0",
        "0-1,38-39,",
        "0\u20131, 38 \u2014 39",
        "[0, 1, 38, 39]",
        "\uff10\uff0c\uff11\u300138\uff5e39",
        "\ufeff0,\u00a01\r\n38-39\u200b",
    ],
)
def test_block_lists(text):
    assert parse_blocks(text, 40) == {0, 1, 38, 39}


@pytest.mark.parametrize("text", ["first", "1.5", "3-1", "1-", "1-2-3", "0:3", "٣", "1" * 500])
def test_anything_else_is_quoted_back(text):
    with pytest.raises(BadInputError, match='Write it like "0, 1, 38-39"') as raised:
        parse_blocks(text, 40)
    assert f'"{text}"' in str(raised.value)


@pytest.mark.parametrize(
    ("text", "said"),
    [("0 -1", "from 0 to 39"), ("0, \u22121", "from 0 to 39"), ("1" + " " * 10**6 + "2", "2,000 characters")],
    ids=["first and last", "minus sign", "huge"],
)
def test_a_list_that_counts_from_the_end_or_is_huge(text, said):
    with pytest.raises(BadInputError, match=said):
        parse_blocks(text, 40)


def test_ranges_of_steps_and_blocks_cost_no_recompile(flux, plant, graphs):
    planted = plant(Planted())

    def quantised_calls(**inputs):
        sampled = flux.sample(compiled(patched(flux.model, "planted", **inputs)), steps=4)
        assert ran_compiled(sampled) and sum(sampled.attention["calls"].values()) == 16
        return sampled.attention["calls"].get("planted", 0)

    assert quantised_calls() == 16
    planted.handed.clear()
    assert quantised_calls(exact_blocks="0, 2-3") == 4
    assert quantised_calls(start_percent=0.2) == 12
    assert quantised_calls(start_percent=0.2, end_percent=0.6, exact_blocks="3") == 6
    assert len(planted.handed) == 22 and len(graphs) == 2


@pytest.mark.parametrize("scope", ["blocks", "model"])
def test_exact_blocks_are_the_ones_named(wan, plant, graphs, scope):
    def weaken_blocks_0_and_2(attention, *args, transformer_options, **kwargs):
        return attention(*args, **kwargs) * (1 if transformer_options["block_index"] == 1 else 0.9)

    plant(Planted(fault=lambda out, call, number: out * 0.9, grade="fast"))
    model = compiled(patched(wan.model, "planted", precision="fast", exact_blocks="1"), scope=scope)
    expected = wan.sample(with_override(wan.model, weaken_blocks_0_and_2))
    sampled = wan.sample(model)
    assert ran_compiled(sampled) and sampled.error_against(expected) < 1e-4 < 0.01 < expected.error_against(
        wan.sample()
    )


def test_another_node_may_copy_the_options_while_sampling(wan, plant):
    def copying(arguments):
        copy.deepcopy(arguments["model_options"])
        return arguments["denoised"]

    plant(Planted())
    model = patched(wan.model, "planted")
    model.set_model_sampler_post_cfg_function(copying)
    assert wan.sample(model).attention["calls"] == {"planted": 12}


def test_the_same_bits_on_the_first_run_the_second_and_after_a_restart(wan, fresh_cache):
    model = patched(wan.model, "triton_fp8")
    first, second = wan.sample(model), wan.sample(model)
    selection.forget()
    assert torch.equal(first.latent, second.latent) and torch.equal(first.latent, wan.sample(model).latent)
    assert first.attention["calls"] == {"triton_fp8": 12}
    wan.assert_matches_stock(first, 0.015)


CHROMA = {**SMALL["flux"].config, "in_dim": 64, "out_dim": 256, "hidden_dim": 64, "n_layers": 5}
del CHROMA["guidance_embed"]


@pytest.mark.parametrize(
    ("family", "config", "first"),
    [
        ("Chroma", CHROMA, "double_blocks.0"),
        ("HiDreamO1", {}, "language_model.layers.0"),
        ("Stable_Cascade_C", {}, "down_blocks.0.2"),
        ("TripoSplat", {}, "blocks.0"),
    ],
)
def test_block_0_is_the_first_with_the_models_own_attention(monkeypatch, family, config, first):
    monkeypatch.setattr(model_base, "model_sampling", lambda *_: None)  # Cascade's takes 30 s on meta tensors.
    kind = getattr(supported_models, family)
    described = kind({**config, **kind.unet_config})
    described.set_inference_dtype(torch.float32, None)
    with torch.device("meta"):
        network = described.get_model({}, device=torch.device("meta")).diffusion_model
    assert find_blocks(network)[0] is network.get_submodule(first)
