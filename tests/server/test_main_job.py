"""Loader, Sage Attention Patch, Compile Model and KSampler, queued on a real server with real Inductor."""

import pytest
import torch

from sagepatch.cli.errors import CommandError
from sagepatch.cli.harness.server import Server, device_flags
from sagepatch.cli.harness.workflows import (
    attention_node,
    compile_node,
    keep_node,
    sampling_workflow,
    trial_attention_node,
)
from support.checkpoints import add_small_models, from_file, write_small_models

TOLERANCE = 0.004
OURS = attention_node(backend="triton_int8")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    write_small_models(folder)
    with Server(folder, [*device_flags(), "--fp32-unet"], pack_name="Sage-Patch v1.0 (测试)") as running:
        yield running


def assert_matches_stock(server, name, outcome, **options):
    stock = server.run(from_file(name, **options))
    assert server.run(from_file(name, [trial_attention_node("zeroed")], **options)).error_against(stock) > 3 * TOLERANCE
    assert outcome.error_against(stock) < TOLERANCE and list(outcome.attention["calls"]) == ["triton_int8"]
    assert "SagePatch" not in stock.log


@pytest.mark.parametrize("name", ["small-flux", "small-sd"])
def test_the_patch_node(server, name):
    outcome = server.run(from_file(name, [OURS], steps=1))
    assert_matches_stock(server, name, outcome, steps=1)
    assert outcome.log.count("SagePatch attention:") == 1


def test_both_nodes_in_either_order_and_no_recompile_for_a_new_seed(server):
    both = [OURS, compile_node(fullgraph=True), keep_node()]
    first, second = server.run(from_file("small-wan", both)), server.run(from_file("small-wan", both[::-1], seed=2))
    assert_matches_stock(server, "small-wan", first)
    assert_matches_stock(server, "small-wan", second, seed=2)
    assert [(run.compile["graphs"], run.compile["compiled_calls"]) for run in (first, second)] == [(1, 6), (0, 6)]
    assert torch.equal(first.latent, server.run(from_file("small-wan", both)).latent)


def test_a_backend_that_cannot_run_fails_at_its_node_and_the_model_lives_on(server):
    before = server.run(from_file("small-wan"))
    with pytest.raises(CommandError, match=r"SagePatchAttention failed: Backend `sage3` cannot run here: .* `auto`"):
        server.run(from_file("small-wan", [attention_node(backend="sage3", precision="fast")]))
    with pytest.raises(CommandError, match="Unknown mode"):
        server.run(from_file("small-wan", [compile_node(mode="fastest")]))
    assert torch.equal(server.run(from_file("small-wan")).latent, before.latent)


def test_the_inputs_that_workflows_rely_on(server):
    def inputs(node):
        info = server.request(f"/object_info/{node}")[node]
        return info["display_name"], info["input_order"]["required"] + info["input_order"].get("optional", [])

    advanced = ["layout", "permute_fix", "start_percent", "end_percent", "exact_blocks"]
    assert inputs("SagePatchAttention") == ("Sage Attention Patch", ["model", "backend", "precision", *advanced])
    advanced = ["scope", "shapes", "mode", "fullgraph"]
    assert inputs("SagePatchCompile") == ("Compile Model", ["model", "fp16_accumulation", *advanced])
    assert inputs("SagePatchFP16Guard") == ("FP16 Accumulation Guard", ["model", "action"])


@pytest.mark.gpu
def test_blocks_that_fetch_their_own_weights_under_dynamic_vram(tmp_path):
    server = Server(tmp_path)
    add_small_models(server)
    with server:
        stock = server.run(sampling_workflow("z-image"))
        ours = server.run(sampling_workflow("z-image", [compile_node(), keep_node()]))
    assert "prepared for dynamic VRAM" in stock.log and ours.error_against(stock) < 0.015
    assert ours.compile["compiled_calls"] and not ours.compile["eager_calls"], ours.log


@pytest.mark.gpu
def test_the_mode_that_tunes_its_kernels(server):
    outcome = server.run(from_file("small-wan", [OURS, compile_node(mode="max-autotune-no-cudagraphs"), keep_node()]))
    assert_matches_stock(server, "small-wan", outcome)
    assert outcome.compile["compiled_calls"] == 6 and not outcome.compile["fallbacks"]
