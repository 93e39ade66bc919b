"""The Raylight node, called for real: Ray actors, xfuser's layer over gloo, ComfyUI's Wan and our Triton kernel."""

import os
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch

from engines.local_ray import local_ray
from engines.ray_worker import Worker, one_block_wan
from engines.shards import exact_shard, unequal_shards
from engines.torchrun import TESTS
from sagepatch.attention import BackendUnavailableError, BadInputError
from sagepatch.attention.engines.versions import EngineError
from sagepatch.attention.kernels.reference import worst_head_error
from sagepatch.cli.comfyui import find_comfyui
from support.host import Sampled, offered_nodes
from support.tensors import DEVICE, bound

# isort: split
import folder_paths
from comfy_execution.utils import CurrentNodeContext

from sagepatch.nodes.host.packs import raylight
from sagepatch.nodes.raylight_patch import SagePatchRaylight

LAYOUTS = {"ring 2": (2, 1), "ulysses 2": (1, 2), "2 x 2": (2, 2)}
TOLERANCE = 0.005


class Actors:
    def __init__(self, ray, workers):
        self.ray, self.workers = ray, workers

    def each(self, method, *arguments, first=None):
        return self.ray.get([getattr(worker, method).remote(*arguments) for worker in self.workers[:first]])

    def node(self, *settings):
        ray_actors = {"workers": self.workers}
        assert SagePatchRaylight.execute(ray_actors, *settings)[0] is ray_actors


@pytest.fixture(scope="module")
def actors(tmp_path_factory):
    if DEVICE.type != "cpu" or sys.platform != "linux":
        pytest.skip("the workers use gloo on Linux's loopback, and run the kernel in the interpreter")
    folder = tmp_path_factory.mktemp("ray")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)  # Ray puts the current folder on the workers' path.
        with local_ray(os.fspath(TESTS)) as ray:
            worker = ray.remote(Worker).options(num_cpus=0)
            actors = Actors(ray, [worker.remote(rank, 4, folder / "meet", str(find_comfyui())) for rank in range(4)])
            assert not any(actors.each("has_imported", "sagepatch"))
            with pytest.raises(BadInputError, match=r"^Raylight's workers hold no model\. Put this node after"):
                actors.node()
            actors.each("load")  # It needs the pack, which that call has brought.
            yield actors


@pytest.fixture(scope="module")
def wan():
    return one_block_wan()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_matches_one_process(actors, wan, layout):
    ring, ulysses = LAYOUTS[layout]
    ranks = ring * ulysses
    actors.each("arrange", ring, ulysses)
    actors.node("triton_int8", "high")
    whole = unequal_shards(ranks, 120, 2, 128, dtype=torch.float32)  # As in the model, to share the kernel's trial.
    for out, report in actors.each("bare", *whole, first=ranks):
        assert report["calls"] == {"triton_int8": ring} and not report["redone"]
        assert report["shapes"][0]["shape"].endswith("lse") == (ring > 1)
        print(f"{layout}, bare attention: {(error := worst_head_error(out, exact_shard(0, 1, *whole))):.2%}")
        assert error < bound("triton_int8")

    results = actors.each("sample", first=ranks)
    for latent, report in results:
        assert report["calls"] == {"triton_int8": ring + 1} and not report["redone"]
        assert torch.equal(latent, results[0][0])
    sampled = Sampled(results[0][0], {}, {}, "")
    print(f"{layout}, Wan: {sampled.error_against(wan.sample(steps=1)):.2%}")
    wan.assert_matches_stock(sampled, TOLERANCE, steps=1)
    assert all(actors.each("xfuser_is_untouched"))


def test_a_later_call_replaces_the_patch_and_disabled_takes_it_out(actors):
    actors.each("arrange", 1, 2)
    actors.node("disabled")
    (before, _), _ = actors.each("sample", first=2)
    actors.node("triton_int8")
    actors.node("native")
    assert [report["calls"] for _, report in actors.each("sample", first=2)] == [{"native": 2}] * 2
    actors.node("disabled")
    assert all(torch.equal(latent, before) and not report for latent, report in actors.each("sample", first=2))


def test_heads_that_do_not_divide_are_refused_and_xfuser_is_restored(actors):
    actors.each("arrange", 1, 2)
    actors.node("native")
    with pytest.raises(BadInputError, match="ulysses_degree=2 does not divide the model's 3 heads"):
        actors.each("bare", *unequal_shards(2, 20, 3, 16), first=2)
    assert all(actors.each("xfuser_is_untouched"))


@pytest.fixture
def configure(actors):
    before = actors.each("get_parallel_dict")[0]
    yield lambda **parallel_dict: actors.each("set_parallel_dict", parallel_dict)
    actors.each("set_parallel_dict", before)


def test_workers_that_split_no_sequence_leave_xfuser_alone(actors, configure):
    configure(is_xdit=False)
    actors.each("arrange", 1, 1)
    actors.node("native")
    assert actors.each("sample", first=1)[0][1]["calls"] == {"native": 1}


def test_what_cannot_work_is_refused_at_the_node(actors, configure):
    with pytest.raises(BackendUnavailableError, match=r"^Backend `flash3` cannot run here"):
        actors.node("flash3")
    configure(is_xdit=True, attention="SPARSE_SAGE")
    with pytest.raises(BadInputError, match=r"^With SPARSE_SAGE.*Set XFuser_attention"):
        actors.node()
    configure(is_xdit=True, kernel="TORCH_FLASH")
    with pytest.raises(EngineError, match=f"use Raylight {raylight.TESTED}"):
        actors.node()


def test_a_worker_on_another_machine_needs_the_pack_installed(actors, monkeypatch, tmp_path):
    monkeypatch.setattr(raylight, "ENTRY", tmp_path / "elsewhere" / "__init__.py")
    actors.node("native")  # These workers can import it by now.
    with pytest.raises(ModuleNotFoundError, match="Install its wheel there"):
        fresh = actors.ray.remote(raylight._portable_patch()).options(num_cpus=0)
        actors.ray.get(fresh.remote(None, str(raylight.ENTRY), None, False))


@pytest.mark.parametrize("ray_actors", [[], {"actors": []}, {"workers": [SimpleNamespace(get_parallel_dict=None)]}])
def test_an_unknown_raylight_is_named(ray_actors):
    with pytest.raises(EngineError, match=f"use Raylight {raylight.TESTED}"):
        SagePatchRaylight.execute(ray_actors)


@pytest.mark.parametrize(("pack", "offered"), [(None, False), ("raylight.disabled", False), ("ComfyUI-Ray", True)])
def test_the_node_is_offered_only_with_raylight(monkeypatch, tmp_path, pack, offered):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "custom_nodes", ([str(tmp_path)], set()))
    if pack:
        (package := tmp_path / pack / "src" / "raylight").mkdir(parents=True)
        (package / "__init__.py").touch()
    assert (SagePatchRaylight in offered_nodes()) == offered


def test_the_node_is_experimental_and_explained():
    node = SagePatchRaylight.GET_NODE_INFO_V1()
    assert node["experimental"] and list(node["output"]) == ["RAY_ACTORS"]
    assert list(node["input"]["required"]) == ["ray_actors", "backend", "precision"]
    assert all(details[1]["tooltip"] for details in node["input"]["required"].values())
    assert node["display_name"] in (TESTS.parent / "web" / "docs" / "SagePatchRaylight.md").read_text(encoding="utf-8")


def test_going_back_to_earlier_settings_misses_the_hosts_cache(monkeypatch):
    monkeypatch.setattr("sagepatch.nodes.host.packs.raylight._last_to_patch", patched_by := ["1"])

    def fingerprint(node, backend):
        with CurrentNodeContext("prompt", node):
            return SagePatchRaylight.fingerprint_inputs(ray_actors=None, backend=backend, precision="balanced")

    first = fingerprint("1", "auto")
    fingerprint("2", "native")
    assert fingerprint("1", "auto") == first
    assert len({first, fingerprint("1", "disabled"), fingerprint("1", "auto")}) == 3
    before, patched_by[0] = fingerprint("1", "auto"), "2"
    assert fingerprint("1", "auto") != before


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_loading_the_node_or_an_adapter_imports_no_engine(monkeypatch):
    for name in ("diffusers", "ray", "raylight", "xfuser", "yunchang"):
        for module in {name, *(module for module in sys.modules if module.startswith(f"{name}."))}:
            monkeypatch.setitem(sys.modules, module, None)
    files = [*TESTS.parent.glob("attention/engines/[!_]*.py"), *TESTS.parent.glob("nodes/**/raylight*.py")]
    assert len(files) >= 7
    for file in files:
        runpy.run_module(".".join(["sagepatch", *file.relative_to(TESTS.parent).with_suffix("").parts]))
