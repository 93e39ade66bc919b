"""Every way in, with the real tools: a wheel, a git URL, and the Registry's archive."""

import json
import re
import shutil
import sys
import zipfile

import pytest
import tomlkit
import torch
from install.scratch import PACK, Environment, contents, packaging_tool, run, succeed
from packaging.requirements import Requirement
from PIL import Image, ImageStat

from sagepatch.cli.doctor.folders import copy_findings
from sagepatch.cli.doctor.launch import WHEEL_LOADER
from sagepatch.cli.harness.server import Server, device_flags
from sagepatch.cli.harness.workflows import attention_node, keep_node, sampling_workflow

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the scratch environments are laid out for Linux")
PROJECT = tomlkit.parse((PACK / "pyproject.toml").read_text(encoding="utf-8")).unwrap()
FOR_DEVELOPERS = ("tests/", ".")
OUTSIDE_THE_ARCHIVE = (
    "cli/demo/tiny-wan.safetensors",
    "cli/demo/train.py",
    "cli/bootstrap.py",
    "cli/install/",
    "install.bat",
)
OUTSIDE_THE_WHEEL = (
    "docs/",
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "LICENSE",
    "pyproject.toml",
    "requirements.txt",
)
OFFLINE = ["--no-index", "--no-build-isolation", "--no-cache-dir"]


def tracked(folder, *options):
    return [name for name in succeed("git", "ls-files", "-z", *options, cwd=folder).split("\0") if name]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, with a sub-package and nested assets that no list can know of."""
    folder = tmp_path_factory.mktemp("repository")
    for name in tracked(PACK, "--cached", "--others", "--exclude-standard"):
        if (PACK / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PACK / name, folder / name)
    for name in ("nodes/later/deep/__init__.py", "web/later/page.md", "example_workflows/later.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    author = ["-c", "user.name=tests", "-c", "user.email=tests@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-verify", "--message", "Snapshot"]):
        succeed("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    succeed(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, repository)
    return next(folder.glob("*.whl"))


def installed(folder, source):
    environment = Environment(folder)
    succeed(environment.python, "-m", "pip", "install", *OFFLINE, source)
    return environment


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return installed(tmp_path_factory.mktemp("from-wheel"), wheel)


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    return installed(tmp_path_factory.mktemp("from-git"), f"git+{repository.as_uri()}")


@pytest.fixture(scope="module")
def comfy(repository, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    settings = {"HOME": home, "XDG_CONFIG_HOME": home, "DO_NOT_TRACK": "1", "COMFY_NO_TELEMETRY": "1"}
    return lambda *words: succeed(packaging_tool("comfy"), "--skip-prompt", *words, cwd=repository, **settings)


def test_no_requirement_can_change_torch():
    lines = [line.partition("#")[0].strip() for line in (PACK / "requirements.txt").read_text().splitlines()]
    assert list(filter(None, lines)) == PROJECT["project"]["dependencies"] == []
    extras = [Requirement(line) for lines in PROJECT["project"]["optional-dependencies"].values() for line in lines]
    assert {extra.name for extra in extras} == {
        "diffusers",
        "kernels",
        "sageattention",
        "transformers",
        "triton-windows",
    }
    triton = next(extra.marker for extra in extras if extra.name == "triton-windows")
    assert triton.evaluate({"sys_platform": "win32"}) and not triton.evaluate({"sys_platform": "linux"})


def test_the_wheel_holds_the_tree(repository, wheel):
    expected = {name for name in tracked(repository) if not name.startswith(FOR_DEVELOPERS + OUTSIDE_THE_WHEEL)}
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {f"sagepatch/{name}" for name in expected}


def test_a_git_url_installs_the_same_files(from_wheel, from_git):
    assert contents(from_git.site / "sagepatch") == contents(from_wheel.site / "sagepatch")


def test_the_doctor_of_a_clone_finds_the_wheel_as_a_second_copy(from_wheel, monkeypatch):
    monkeypatch.syspath_prepend(from_wheel.site)
    [finding] = copy_findings([])
    assert str(from_wheel.site) in finding.detail and finding.cure.endswith("uninstall --yes sagepatch")


def test_the_demo_paints_outside_the_checkout(from_git, tmp_path):
    output = succeed(from_git.folder / "bin" / "sagepatch", "demo", "--prompt", " Rocket", cwd=tmp_path)
    assert re.search(r"Kernels that ran:\n +\S+: [1-9]\d* calls", output), output
    assert re.search(r"Block calls: [1-9]\d* compiled, 0 uncompiled", output), output
    assert float(re.search(r"PSNR against stock: (inf|[\d.]+)", output)[1]) > 35
    assert float(re.search(r"a step \(([\d.]+)x\)", output)[1]) > 0.05
    if not torch.cuda.is_available():
        assert 0.5 < float(re.search(r"triton_int8 is ([\d.]+)% off", output)[1]) < 2
    assert output.rstrip().endswith(str(tmp_path / "sagepatch-demo.png"))
    with Image.open(tmp_path / "sagepatch-demo.png") as sheet:
        stock, ours, difference = (
            ImageStat.Stat(sheet.crop((left + 30, 60, left + 370, 400))).mean for left in (0, 396, 792)
        )
    red, _, blue = stock
    assert blue > red + 15 and ours == pytest.approx(stock, abs=2) and sum(difference) < sum(stock)


def test_without_torch_the_demo_says_which_python_to_use(tmp_path):
    status, output = run(Environment(tmp_path / "empty", hidden=["*"]).python, PACK / "__init__.py", "demo")
    assert status == 1 and "has no torch" in output and "bootstrap.py" in output and "Traceback" not in output


def test_a_one_line_file_loads_the_wheel_into_comfyui(from_wheel, tmp_path, monkeypatch):
    line = re.search(r"^from sagepatch import .*", (PACK / "docs" / "install.md").read_text("utf-8"), re.MULTILINE)[0]
    server = Server(tmp_path, device_flags())
    for link in (tmp_path / "custom_nodes").iterdir():
        link.unlink()
    (tmp_path / "custom_nodes" / WHEEL_LOADER).write_text(line)
    monkeypatch.setattr(sys, "executable", str(from_wheel.python))
    with server:
        node = server.request("/object_info/SagePatchAttention")["SagePatchAttention"]
    assert node["python_module"] == "custom_nodes.load_sagepatch"


def test_comfy_node_validate(comfy):
    output = comfy("node", "validate")
    assert "All validation checks passed" in output and "warning" not in output.lower(), output


def test_the_packed_archive_samples_without_triton_and_its_doctor_sees_the_flags(comfy, repository, tmp_path):
    comfy("node", "pack")
    pack = tmp_path / "custom_nodes" / "SagePatch"
    with zipfile.ZipFile(repository / "node.zip") as archive:
        files = {name for name in archive.namelist() if not name.endswith("/")}
        assert files == {
            name for name in tracked(repository) if not name.startswith(FOR_DEVELOPERS + OUTSIDE_THE_ARCHIVE)
        }
        archive.extractall(pack)
    status, output = run(sys.executable, pack / "__init__.py", "demo", cwd=tmp_path)
    assert status == 1 and "from a git clone" in output and "Traceback" not in output
    status, output = run(sys.executable, pack / "__init__.py", "install", cwd=tmp_path)
    assert status == 1 and output.rstrip().endswith(" doctor") and "Traceback" not in output
    plain = Environment(tmp_path / "python", hidden=["triton*", "kernels*", "diffusers*"])
    flags = [*device_flags(), "--fast", "fp16_accumulation", "--disable-metadata"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", str(plain.python))
        patch.delenv("PYTHONPYCACHEPREFIX", raising=False)
        with Server(tmp_path, flags) as server:
            stock = server.run(sampling_workflow("small-wan"))
            patched = server.run(sampling_workflow("small-wan", [attention_node(), keep_node()]))
            # A Python with only psutil, so that the doctor spends no time on kernels.
            bare = Environment(tmp_path / "bare", hidden=["[!p]*", "p[!s]*"])
            report = json.loads(succeed(bare.python, pack / "__init__.py", "doctor", "--json"))
    served = patched.attention["shapes"]
    assert served and all(entry["kernel"].startswith("native") and entry["calls"] for entry in served)
    assert patched.error_against(stock) < 0.01
    assert "open the SagePatch tab" in patched.log
    flags = next(finding["detail"] for finding in report["findings"] if finding["title"] == "Launch flags")
    assert "--fast: fp16 accumulation is on" in flags and "--disable-metadata" not in flags
