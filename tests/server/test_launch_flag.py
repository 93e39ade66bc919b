"""--use-sage-attention --fast, with a `sageattention` that fails to import."""

import os

import pytest
import torch

from sagepatch.cli.errors import CommandError
from sagepatch.cli.harness.server import Server
from sagepatch.cli.harness.workflows import attention_node, compile_node, keep_node, sampling_workflow
from support.checkpoints import (
    IN_FP16,
    STOCK_COMPILE,
    add_small_models,
    compiles_fp16,
    from_file,
    write_overflowing_flux,
)

FLAGS = ["--use-sage-attention", "--fast", *([] if torch.cuda.is_available() else ["--cpu"])]
EXACT = attention_node(backend="native")
# Adds the tests' architectures, of which one never reaches the host's hook.
LOOKING_PACK = """
import logging
NODE_CLASS_MAPPINGS = {}
try:
    import sageattention
except Exception as error:
    logging.info("Another pack sees %r", error)
"""


def broken_sage(folder):
    (folder / "site").mkdir()
    (folder / "site" / "sageattention.py").write_text("raise OSError('DLL load failed')")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    write_overflowing_flux(folder)
    server = Server(folder, FLAGS, {**broken_sage(folder), "SAGEPATCH_LAUNCH_FLAG": "triton_int8"})
    add_small_models(server)
    (folder / "custom_nodes" / "looking.py").write_text(LOOKING_PACK)
    with server:
        yield server


def test_it_starts_says_so_once_and_hides_nothing(server):
    assert server.log().count("sageattention is installed but fails to import (OSError: DLL load failed)") == 1
    assert "Another pack sees OSError('DLL load failed')" in server.log()


def test_the_doctor_knows_that_it_is_in_effect(server):
    assert "is in effect: every model gets" in str(server.request("/sagepatch/doctor"))


@pytest.mark.parametrize("name", ["wan", "pixart"])
def test_every_model_gets_checked_attention_and_a_node_overrides_it(server, name):
    flag, node = (server.run(sampling_workflow(name, patches, steps=1)) for patches in ([], [EXACT]))
    assert list(flag.attention["calls"]) == ["triton_int8"] and flag.attention["checked_calls"]
    assert list(node.attention["calls"]) == ["native"] and node.log.count("SagePatch attention:") == 1
    assert 0 < flag.error_against(node) < 0.005


@pytest.mark.parametrize("block", ["double", "single"])
@compiles_fp16
def test_the_overflow_through_compile_model(server, block):
    eager, ours = (
        server.run(from_file(f"overflow-{block}", [IN_FP16, *patches]))
        for patches in ([], [compile_node(), keep_node()])
    )
    assert ours.compile["compiled_calls"] == 4 and ours.attention["calls"] == {"triton_int8": 4}
    assert ours.latent.isfinite().all() and ours.error_against(eager) < 0.005


@compiles_fp16
def test_the_reported_case_needs_no_node(server):
    """The flag, --fast and someone else's compile node."""
    eager, theirs = (server.run(from_file("overflow-double", [IN_FP16, *patches])) for patches in ([], [STOCK_COMPILE]))
    assert theirs.attention["calls"] == {"triton_int8": 4} and 0 < theirs.error_against(eager) < 0.005


def test_opting_out_leaves_the_host_alone(tmp_path):
    environment = {**broken_sage(tmp_path), "SAGEPATCH_LAUNCH_FLAG": "off"}
    with pytest.raises(CommandError, match="OSError: DLL load failed"), Server(tmp_path, FLAGS, environment):
        pass
