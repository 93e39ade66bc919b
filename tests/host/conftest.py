import functools
import shutil
import sys

import pytest
import torch

from sagepatch.compile_patches import compiler
from sagepatch.runtime import storage, verdict
from support.host import Fixture, listening  # Puts ComfyUI on the path, for every test in this folder.


@pytest.fixture(scope="session")
def small():
    """Loads each small model once."""
    return functools.cache(Fixture)


@pytest.fixture
def wan(small):
    return small("wan")


@pytest.fixture
def flux(small):
    return small("flux")


@pytest.fixture(autouse=True)
def _nothing_said_or_compared_yet():
    from sagepatch.nodes.host.editor import notices

    notices._said.clear()
    verdict.forget()
    shutil.rmtree(storage.cache_folder() / "verdicts", ignore_errors=True)


@pytest.fixture
def graphs(monkeypatch):
    """Real Dynamo from an empty cache, but its graphs run as traced: Inductor takes half a minute for each on a CPU.

    The list holds every graph. Its `backend` can be replaced, to plant a fault.
    """

    class Graphs(list):
        def backend(self, graph):
            return graph.forward

    built, lookup = Graphs(), torch._dynamo.lookup_backend

    def record(graph, inputs):
        built.append(graph)
        return built.backend(graph)

    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda name: record if name == "inductor" else lookup(name))
    compiler.forget()
    yield built
    compiler.forget()


@pytest.fixture
def take_over(plant, monkeypatch):
    """Gives the launch flag, with a setting, for one test."""
    import comfy.sampler_helpers

    from sagepatch.nodes.host.flag import early_start, launch_flag

    monkeypatch.setattr(early_start, "in_effect", False)
    monkeypatch.setattr(comfy.sampler_helpers, "prepare_model_patcher", comfy.sampler_helpers.prepare_model_patcher)
    monkeypatch.setattr(launch_flag.args, "use_sage_attention", False)
    monkeypatch.setattr(early_start, "claimed", True)
    monkeypatch.setitem(sys.modules, "sageattention", None)

    def with_setting(setting):
        monkeypatch.setenv(early_start.SETTING, setting)
        with listening() as records:
            launch_flag.take_over()
        return "\n".join(record.getMessage() for record in records)

    return with_setting
