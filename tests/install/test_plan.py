"""The install plan, over every combination of torch, CUDA, Python, GPU and kind of ComfyUI."""

import itertools
from dataclasses import replace

import pytest

from sagepatch.cli.machine import Machine
from sagepatch.cli.packages.plan import make_plan

TRITON_BY_TORCH = {
    "2.7.1": "3.3", "2.8.0": "3.4", "2.9.1": "3.5", "2.10.0": "3.6",
    "2.11.0": "3.6", "2.12.0": "3.7", "2.13.0": "3.7", "2.14.1": "3.8", "2.15.0": "3.9", "2.16.0": "3.9",
}  # fmt: skip
SAGE_BY_CUDA = {"12.6": None, "12.8": "cu128", "12.9": "cu128", "13.0": "cu130", "13.2": "cu130"}
TORCH_WITH_SAGE = {"2.10.0", "2.11.0", "2.12.0", "2.13.0", "2.14.1", "2.15.0", "2.16.0"}
GPUS = {"Turing": 75, "A100": 80, "Ampere": 86, "Ada": 89, "Hopper": 90, "B200": 100, "RTX 50": 120, "GB10": 121}
GPUS_WITH_SAGE = {"A100", "Ampere", "Ada", "Hopper", "RTX 50"}
HAS_HEADERS = {"portable": False, "Desktop": True, "venv": True}
WINDOWS = Machine("win32", (3, 13), torch="2.14.1+cu130", cuda="13.0", device="cuda", generation=89)
LINUX = replace(WINDOWS, system="linux", triton_for_torch="3.8.0", packages={"triton": "3.8.0"})
POST6 = "2.2.0+cu130torch2.10.0andhigher.post6"


def names(plan):
    return [package.name for package in plan.packages]


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("torch", TRITON_BY_TORCH)
def test_the_table_for_windows(torch, gpu):
    for cuda, minor, kind in itertools.product(SAGE_BY_CUDA, (10, 11, 12, 13), HAS_HEADERS):
        machine = replace(WINDOWS, python=(3, minor), kind=kind, has_headers=HAS_HEADERS[kind], generation=GPUS[gpu])
        machine = replace(machine, torch=f"{torch}+cu{cuda.replace('.', '')}", cuda=cuda)
        plan = make_plan(machine)
        if gpu == "Turing" or (gpu in ("B200", "RTX 50", "GB10") and cuda == "12.6"):
            assert plan.refusal and not plan.packages and not plan.headers, machine
            continue
        triton, *sage = plan.packages
        assert triton.name == "triton-windows" and triton.version.startswith(f"{TRITON_BY_TORCH[torch]}."), machine
        assert (f"/python_3.{minor}." in plan.headers.url) if kind == "portable" else not plan.headers, machine
        if torch in TORCH_WITH_SAGE and gpu in GPUS_WITH_SAGE and (build := SAGE_BY_CUDA[cuda]):
            file = f"sageattention-2.2.0%2B{build}torch2.10.0andhigher.post6-cp310-abi3-win_amd64.whl"
            assert sage[0].download.url.endswith(f"/v2.2.0-windows.post6/{file}"), machine
            assert len(sage[0].download.sha256) == 64
        else:
            assert not sage and "SageAttention is left out" in plan.notes[0], machine
        assert make_plan(machine, sage=False).packages == (triton,)
        installed = {package.name: package.version for package in plan.packages}
        again = make_plan(replace(machine, packages=installed, has_headers=True))
        assert not (again.packages or again.headers or again.refusal), machine


@pytest.mark.parametrize(
    ("asked_for", "present", "planned"),
    [("3.10.0", "3.9.0.post30", ["3.10.*"]), ("3.10.0", "3.10.1.post31", []), ("", "3.9.0.post30", [""])],
)
def test_a_newer_torch_gets_the_triton_that_it_asks_for_or_the_newest(asked_for, present, planned):
    machine = replace(WINDOWS, torch="2.17.0+cu130", triton_for_torch=asked_for, packages={"triton-windows": present})
    plan = make_plan(machine, sage=False)
    assert not plan.refusal and [package.version for package in plan.packages] == planned


@pytest.mark.parametrize("torch", TRITON_BY_TORCH)
def test_the_table_for_linux(torch):
    triton = f"{TRITON_BY_TORCH[torch]}.0"
    for cuda, gpu in itertools.product(SAGE_BY_CUDA, GPUS):
        machine = replace(LINUX, torch=torch, cuda=cuda, generation=GPUS[gpu], triton_for_torch=triton)
        machine = replace(machine, packages={"triton": triton})
        offered = gpu == "Hopper" and cuda.startswith("13") and torch in TORCH_WITH_SAGE
        assert names(make_plan(machine)) == ["fa3-fwd"] * offered, machine
        assert names(make_plan(machine, fa3=False)) == []


@pytest.mark.parametrize(
    ("changes", "cause", "kitchen"),
    [
        ({"cuda": "", "rocm": "7.1", "generation": 0}, "AMD", True),
        ({"system": "darwin", "cuda": "", "generation": 0}, "Apple", False),
        ({"generation": 75}, "sm75", True),
        ({"generation": 70}, "sm70", False),
        ({"generation": 61}, "sm61", False),
        ({"torch": "2.14.1+cpu", "cuda": "", "generation": 0}, "without CUDA", True),
        ({"generation": 0}, "no NVIDIA GPU", True),
        ({"torch": "2.6.0+cu126"}, "too old", True),
        ({"python": (3, 14), "has_headers": False}, "Python 3.14", True),
        ({"architecture": "arm64"}, "arm64", True),
        ({"system": "linux", "kind": "system"}, "virtual environment", True),
    ],
)
def test_it_declines_and_says_what_still_works(changes, cause, kitchen):
    plan = make_plan(replace(WINDOWS, **changes))
    assert not plan.packages and not plan.headers
    assert cause in plan.refusal and "`native`" in plan.refusal and ("`kitchen`" in plan.refusal) == kitchen


@pytest.mark.parametrize(
    ("machine", "packages", "replaced"),
    [
        (WINDOWS, {"triton-windows": "3.8.0.post28"}, None),
        (WINDOWS, {"triton-windows": "3.7.1.post27"}, ("triton-windows",)),
        (WINDOWS, {"triton": "3.8.0"}, ("triton",)),
        (WINDOWS, {"triton": "3.1.0", "triton-windows": "3.8.0.post29"}, ("triton", "triton-windows")),
        (LINUX, {}, ()),
        (LINUX, {"triton": "3.5.1"}, ("triton",)),
        (replace(LINUX, triton_for_torch=""), {"pytorch-triton": "3.9.0+git1a2b"}, None),
    ],
)
def test_a_triton_that_does_not_match_is_replaced(machine, packages, replaced):
    plan = make_plan(replace(machine, packages=packages), sage=False)
    assert [package.replaces for package in plan.packages] == ([] if replaced is None else [replaced])


@pytest.mark.parametrize(
    ("present", "replaced"),
    [
        ("1.0.6", True),
        ("2.2.0+cu130torch2.9.0andhigher.post4", True),
        ("2.2.0+cu128torch2.10.0andhigher.post6", True),
        ("2.2.0+cu130torch2.9.1.post6", True),
        ("2.2.0+cu130torch2.14.0.post6", False),
        (POST6, False),
        ("2.2.0+cu130torch2.10.0andhigher.post8", False),
        ("2.2.0", False),
    ],
)
def test_an_outdone_sage_is_replaced_and_a_newer_or_self_built_one_kept(present, replaced):
    assert ("sageattention" in names(make_plan(replace(WINDOWS, packages={"sageattention": present})))) == replaced
