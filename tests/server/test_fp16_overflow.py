"""Flux's fp16 overflow, on a machine with no Sage and, on the CPU, no Triton."""

import pytest
import torch

from sagepatch.cli.errors import CommandError
from sagepatch.cli.harness.server import Server, device_flags
from sagepatch.cli.harness.workflows import attention_node, compile_node, keep_node, trial_attention_node
from support.checkpoints import IN_FP16, STOCK_COMPILE, compiles_fp16, from_file, write_overflowing_flux

TOLERANCE = 0.005
BLOCKER = "import sys\nsys.modules.update(dict.fromkeys({}))\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    write_overflowing_flux(folder)
    (blocker := folder / "custom_nodes" / "blocker").mkdir(parents=True)
    absent = ["sageattention"] if torch.cuda.is_available() else ["sageattention", "triton"]
    (blocker / "prestartup_script.py").write_text(BLOCKER.format(absent))
    with Server(folder, device_flags(), {"TRITON_INTERPRET": "0"}) as running:
        yield running


def test_the_pack_loads_and_falls_back_to_what_there_is(server):
    outcome = server.run(from_file("overflow-double", [attention_node(), keep_node()]))
    assert outcome.attention["calls"] and outcome.error_against(server.run(from_file("overflow-double"))) < TOLERANCE
    with pytest.raises(CommandError, match="`sage` cannot run here"):
        server.run(from_file("overflow-double", [attention_node(backend="sage")]))


@compiles_fp16
def test_compile_model_equals_eager(server):
    for name in ("overflow-double", "overflow-single"):
        eager, ours = (
            server.run(from_file(name, [IN_FP16, *patches]))
            for patches in ([], [compile_node(fullgraph=True), keep_node()])
        )
        assert ours.compile["compiled_calls"] == 4 and ours.error_against(eager) < TOLERANCE
    zeroed = server.run(from_file("overflow-double", [IN_FP16, trial_attention_node("zeroed")]))
    assert zeroed.error_against(server.run(from_file("overflow-double", [IN_FP16]))) > 3 * TOLERANCE


@compiles_fp16
@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, stock compile gets this small model right")
def test_stock_compile_is_wrong_without_the_guard_and_right_with_it(server):
    guard = ("SagePatchFP16Guard", {"action": "disable"})
    eager = server.run(from_file("overflow-double", [IN_FP16]))
    assert not server.run(from_file("overflow-double", [IN_FP16, STOCK_COMPILE])).error_against(eager) < 10 * TOLERANCE
    cured = server.run(from_file("overflow-double", [IN_FP16, STOCK_COMPILE, guard]))
    assert cured.error_against(eager) < TOLERANCE and "compiled earlier without the guard" in cured.log
    assert not torch.equal(cured.latent, eager.latent)  # It did run compiled.
    assert torch.equal(server.run(from_file("overflow-double", [IN_FP16, guard, STOCK_COMPILE])).latent, cured.latent)
