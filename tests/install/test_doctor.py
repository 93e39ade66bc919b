"""The doctor: for real with planted faults, and its cures for machines that we lack."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from install.scratch import PACK, Environment, run, succeed

from sagepatch.attention.backends import BACKENDS
from sagepatch.cli import main, probing
from sagepatch.cli.doctor import folders, installing, kernels
from sagepatch.cli.doctor.launch import Running, launch_findings
from sagepatch.cli.doctor.redaction import redacted
from sagepatch.cli.doctor.server import server_findings
from sagepatch.cli.machine import Machine
from sagepatch.cli.probing import Answer, probe
from sagepatch.cli.shell import own_command, typed

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it runs the cures in a POSIX shell")
USER, TOKEN = "m.okafor", "hf_" + "a1B2" * 9
# It writes a compiler's complaint in cp850 and in GBK, leaks a token, and dies.
CRASHING_SAGE = """
import os
os.write(1, "Ungültig".encode("cp850") + "拒绝访问".encode("gbk") + b"\\n")
os.write(2, f"cannot open {__file__} with {os.environ['HF_TOKEN']}\\n".encode())
os.abort()
"""
WINDOWS = Machine("win32", (3, 13), torch="2.14.1+cu130", cuda="13.0", device="cuda", generation=89)
READY = replace(WINDOWS, packages={"triton-windows": "3.8.0.post29"})
CACHES = {"TRITON_CACHE_DIR": Path("triton-cache"), "TORCHINDUCTOR_CACHE_DIR": Path("inductor-cache")}
WORKS, ABSENT = Answer("works", "it works"), Answer("absent", "it is not installed")


@pytest.fixture(scope="module")
def examined(tmp_path_factory):
    """A clone in a user's home, beside a second copy, with a Sage that crashes."""
    home = tmp_path_factory.mktemp("users") / USER
    for name in ("SagePatch", "sagepatch-old", "sagepatch.disabled"):
        left_out = shutil.ignore_patterns(".*", "tests", "docs", "__pycache__")
        shutil.copytree(PACK, home / "My ComfyUI" / "custom_nodes" / name, ignore=left_out)
    environment = Environment(home / "venv")
    (environment.site / "sageattention.py").write_text(CRASHING_SAGE, encoding="utf-8")
    (home / ".triton" / "cache").mkdir(parents=True)
    (home / ".triton" / "cache" / "kernel").write_bytes(bytes(3 * 2**20))
    settings = {"HOME": home, "HF_TOKEN": TOKEN, "TRITON_CACHE_DIR": None}
    script = home / "My ComfyUI" / "custom_nodes" / "SagePatch" / "__init__.py"
    output = succeed(environment.python, script, "doctor", "--json", **settings)
    report = json.loads(output)
    return home, output, report["text"], {finding["title"]: finding for finding in report["findings"]}


def follow(finding, home):
    succeed("sh", "-c", finding["cure"].splitlines()[-1], HOME=home)


@on_linux
def test_a_crash_is_a_finding_and_the_other_backends_are_still_tried(examined):
    _, _, text, findings = examined
    states = {name: finding for title, finding in findings.items() for name in title.replace(",", "").split()[1:]}
    assert states["sage"]["level"] == "problem" and "it crashed the process" in states["sage"]["detail"]
    assert '"${HOME}/venv/bin/python" -m pip uninstall --yes sageattention' in states["sage"]["cure"]
    assert all(states[name]["detail"] for name in BACKENDS)
    assert states["native"]["level"] == states["triton_int8"]["level"] == "ok"
    assert findings["Triton"]["level"] == findings["Inductor"]["level"] == "ok"
    assert "2 problems found" in text


@on_linux
def test_the_report_holds_no_user_name_and_no_token(examined):
    _, output, text, _ = examined
    assert "cannot open ${HOME}/venv" in text
    assert USER not in output and TOKEN not in output


@on_linux
def test_the_cures_run_as_printed(examined):
    home, _, _, findings = examined
    assert findings["Cache of Triton's kernels"]["detail"].startswith("3.")
    follow(findings["Cache of Triton's kernels"], home)
    assert not (home / ".triton" / "cache").exists()
    follow(findings["A second copy of SagePatch"], home)
    remaining = {path.name for path in (home / "My ComfyUI" / "custom_nodes").iterdir()}
    assert remaining == {"SagePatch", "sagepatch-old.disabled", "sagepatch.disabled"}


@on_linux
def test_a_python_without_torch(tmp_path):
    status, output = run(Environment(tmp_path / "empty", hidden=["*"]).python, PACK / "__init__.py", "doctor")
    assert status == 0 and "PROBLEM torch: this Python has none" in output


@pytest.mark.parametrize("name", ["doctor", "install"])
def test_a_python_that_may_not_start_another(tmp_path, monkeypatch, capsys, name):
    (blocked := tmp_path / "python.exe").write_bytes(b"")
    monkeypatch.setattr(sys, "executable", str(blocked))
    assert main([name]) == 1
    assert "python.exe could not be started" in (message := capsys.readouterr().err) and "virus scanner" in message


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import time; time.sleep(60)", "no answer in 2 seconds"),
        ("import os; os._exit(3)", "exit status 3"),
        ("raise OSError('DLL load failed')", "OSError: DLL load failed"),
    ],
)
def test_a_torch_that_hangs_exits_or_raises(tmp_path, monkeypatch, source, reason):
    monkeypatch.setattr(probing, "SECONDS", 2 if "sleep" in source else 60)
    (tmp_path / "torch.py").write_text(source)
    answer = probe(["torch"], {"PYTHONPATH": str(tmp_path)})["torch"]
    assert answer.state == "broken" and reason in answer.reason


def test_a_crash_in_a_probe_does_not_bar_the_backend_from_comfyui(tmp_path, fresh_cache):
    (tmp_path / "sageattention.py").write_text("import os\ndef sageattn(*_, **__): os._exit(3)")
    assert "exit status 3" in probe(["sage"], {"PYTHONPATH": str(tmp_path)})["sage"].reason
    assert not list(fresh_cache.rglob("*.json"))


def problems(machine, **answers):
    backends = ["triton_int8", "sage", "sage_fp8_cuda", "flash3"]
    answers = {**dict.fromkeys(["triton", "inductor", *backends], WORKS), **answers}
    return [found for found in kernels.kernel_findings(machine, answers, backends, CACHES) if found.level == "problem"]


@pytest.mark.parametrize(
    ("machine", "answer"),
    [
        (WINDOWS, ABSENT),
        (replace(READY, has_headers=False), Answer("broken", "CalledProcessError: tcc.exe returned 1")),
        (replace(WINDOWS, packages={"triton-windows": "3.5.1.post24"}), WORKS),
    ],
)
def test_a_missing_or_mismatched_triton_is_one_problem_that_leads_to_the_installer(machine, answer):
    [problem] = problems(machine, triton=answer, inductor=Answer("broken", "TritonMissing"), triton_int8=answer)
    assert str(PACK / "install.bat") in problem.cure and problem.cure.endswith(own_command("install"))


def test_a_copy_without_the_installer_gives_pips_commands(monkeypatch, tmp_path):
    monkeypatch.setattr(installing, "INSTALLER", tmp_path / "install.bat")
    machine = replace(WINDOWS, packages={"triton": "3.2.0"}, has_headers=False)
    [problem] = problems(machine, triton=Answer("broken", "ImportError"))
    _, removing, triton, sage, headers = problem.cure.splitlines()
    assert "install.bat" not in problem.cure and removing.endswith("uninstall --yes triton")
    assert triton.endswith('install --no-deps "triton-windows==3.8.0.post29"')
    assert "cu130" in sage and "whl#sha256=1635283f" in redacted(sage) and "python_3.13.2_include_libs.zip" in headers


def test_on_turing_a_missing_triton_is_no_problem():
    assert not problems(replace(WINDOWS, generation=75), triton=ABSENT, inductor=Answer("broken", "TritonMissing"))


@pytest.mark.parametrize(
    ("with_empty_cache", "reason", "cure"),
    [
        (WORKS, "ImportError: DLL load failed while importing cuda_utils", "triton-cache"),
        (None, "ImportError: DLL load failed while importing libtriton", "VCRedist"),
        (None, "SyntaxError", "uninstall --yes triton-windows"),
    ],
)
def test_the_cure_for_a_broken_triton_follows_its_cause(monkeypatch, with_empty_cache, reason, cure):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(kernels, "probe", lambda *_: {"triton": with_empty_cache or Answer("broken", reason)})
    [problem] = problems(READY, triton=Answer("broken", reason))
    assert cure in problem.cure


def test_a_sage_for_another_torch_is_one_problem_and_is_replaced():
    machine = replace(READY, packages={**READY.packages, "sageattention": "2.2.0"})
    broken = Answer("broken", "DLL load failed while importing _fused")
    [problem] = problems(machine, sage=broken, sage_fp8_cuda=broken)
    assert problem.title == "Backend sage, sage_fp8_cuda"
    assert problem.cure.endswith(f"uninstall --yes sageattention\n{own_command('install')}")


@pytest.mark.parametrize(
    ("version", "answer", "cause"),
    [
        ("1.0.6", WORKS, "version 1.0.6 is not the best build"),
        ("2.2.0", Answer("broken", "AssertionError: SM89 kernel is not available."), "no kernel for this GPU (sm89)"),
    ],
)
def test_a_sage_that_does_not_fit_the_card(version, answer, cause):
    [problem] = problems(replace(READY, packages={**READY.packages, "sageattention": version}), sage=answer)
    assert cause in problem.detail and problem.cure.endswith(own_command("install"))


@pytest.mark.parametrize(("cuda", "generation", "slow"), [("12.8", 86, True), ("13.0", 86, False), ("12.6", 61, False)])
def test_a_torch_that_turns_kitchens_kernels_off(cuda, generation, slow):
    finding = kernels.torch_finding(replace(WINDOWS, cuda=cuda, generation=generation), WORKS)
    assert (finding.level == "problem" and "Kitchen" in finding.detail and "cu130" in finding.cure) == slow


def test_a_model_that_is_paged_and_a_flag_that_did_not_take_effect():
    facts = {"flag_in_effect": False, "models": [["WAN22", 14 * 2**30, 9 * 2**30], ["SDXL", 5 * 2**30, 9 * 2**30]]}
    flag, paged, fitting = server_findings(facts, Running(PACK, ("--use-sage-attention",), PACK))
    assert "left to ComfyUI" in flag.detail and "custom_nodes" in flag.cure
    assert paged.title == "Model WAN22 is paged" and "14.0 GiB" in paged.detail and "int8" in paged.cure
    assert (fitting.level, fitting.cure) == ("ok", "")


@pytest.mark.parametrize("driver", [True, False])
def test_a_cpu_build_of_torch_is_a_problem_only_beside_an_nvidia_driver(monkeypatch, driver):
    monkeypatch.setattr(shutil, "which", lambda name: name if driver else None)
    finding = kernels.torch_finding(Machine("win32", (3, 13), torch="2.14.1+cpu"), WORKS)
    assert (finding.level == "problem" and "--index-url" in finding.cure) if driver else finding.level == "ok"


def test_a_cache_that_cannot_be_written_or_is_too_deep_for_windows(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(folders, "WINDOWS", True)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / ("deep" * 25)))
    timings, triton, _ = folders.cache_findings(tmp_path / "file" / "cache")
    assert "cannot be written" in timings.detail and "setx SAGEPATCH_CACHE" in timings.cure
    assert "260 characters" in triton.detail and "setx TRITON_CACHE_DIR" in triton.cure


@pytest.mark.parametrize(
    ("flags", "shown"),
    [("--fast --port 1", True), ("--fast autotune fp16_accumulation", True), ("--fast autotune --port 1", False)],
)
def test_fp16_accumulation_is_read_from_the_flags(flags, shown):
    assert ("fp16 accumulation" in next(launch_findings(Running(PACK, tuple(flags.split()), PACK))).detail) == shown


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r'"C:\Users\Jo Sage\ComfyUI"', r'"%USERPROFILE%\ComfyUI"'),
        (r"'c:\\users\\jo sage\\x.dll'", r"'%USERPROFILE%\\x.dll'"),
        (r"C:\Users\JOSAGE~1\Temp\torchinductor_sage", r"%USERPROFILE%\Temp\torchinductor_%USERNAME%"),
        (r"D:\sage\ai-sage\sagepatch", r"D:\%USERNAME%\ai-%USERNAME%\sagepatch"),
        ("Backend sage with --use-sage-attention", "Backend sage with --use-sage-attention"),
        ("https://jo:hunter2@localhost/x?token=abc&y=1", "https://<hidden>@localhost/x?token=<hidden>&y=1"),
        (f"{TOKEN} and correct-horse", "<hidden> and <hidden>"),
    ],
)
def test_redaction_on_windows(monkeypatch, text, expected):
    for name, value in {"USERPROFILE": r"C:\Users\Jo Sage", "LOGNAME": "sage", "MY_API_KEY": "correct-horse"}.items():
        monkeypatch.setenv(name, value)
    assert redacted(text, windows=True) == expected


@on_linux
def test_a_printed_command_survives_the_shell():
    name = 'a "b" $HOME `c` \\ & (d)'
    assert succeed("sh", "-c", typed(["printf", "%s", name])) == name


@pytest.mark.gpu
def test_on_a_gpu_triton_and_inductor_compile():
    answers = probe(["torch", "triton", "inductor", "native", "triton_int8"])
    assert {name: answer.state for name, answer in answers.items()} == dict.fromkeys(answers, "works"), answers
    assert answers["torch"].facts["generation"] >= 80


def test_the_table_of_speeds_names_the_machine_and_holds_only_backends_that_work():
    finding = kernels.speed_finding({"native": WORKS, "triton_int8": Answer("broken")}, ["native", "triton_int8"])
    rows = [[cell.strip() for cell in line.split("|")[1:3]] for line in finding.detail.splitlines() if "|" in line][2:]
    assert finding.level == "ok" and rows and all(name.startswith("native/") for name, _ in rows)
    assert all(float(cell.split(",")[0]) > 0 for _, cell in rows) and "torch 2." in finding.detail
    template = (PACK / ".github/ISSUE_TEMPLATE/kernel-speeds.yml").read_text(encoding="utf-8")
    assert template.splitlines()[0].removeprefix("name: ") in finding.detail
