"""The installer, for real: pip or uv, a scratch environment, a file server on loopback, and a kernel at the end."""

import base64
import hashlib
import http.server
import io
import signal
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest
from install.scratch import AS_A_USER, Environment, beside_this_python, packaging_tool, run, variables

from sagepatch.cli.packages import catalogue

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the scratch environments are laid out for Linux")
TRITON, SAGE = catalogue.TRITON_WINDOWS[2, 14], catalogue.SAGE[13][0]
TRITON_FILE, SAGE_FILE = f"triton_windows-{TRITON}-py3-none-any.whl", f"sageattention-{SAGE}-py3-none-any.whl"
HEADERS = {"include/Python.h": "new", "include/cpython/code.h": "new", "libs/python3.lib": "new", "README": "stray"}
UNDONE = "Everything is as it was before."


def archive(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as packed:
        for name, text in files.items():
            packed.writestr(name, text)
    return content.getvalue()


def distribution(name, version, files):
    """It depends on a torch that does not exist, so an install with dependencies fails."""
    info = f"{name}-{version}.dist-info"
    files = {
        **files,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nRequires-Dist: torch==0.0.1\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }

    def row(path, text):
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
        return f"{path},sha256={digest},{len(text.encode())}\n"

    return {**files, f"{info}/RECORD": "".join(map(row, files, files.values())) + f"{info}/RECORD,,\n"}


def sage_wheel(files=None):
    """The real wheel is for Windows. This one has its name, and the kernels of SageAttention 1, let onto the CPU."""
    source = beside_this_python("sage1")
    real = {path.relative_to(source).as_posix(): path.read_text() for path in source.glob("sageattention/*.py")}
    real = {name: text.replace("assert q.is_cuda", "assert True") for name, text in real.items()}
    return archive(distribution("sageattention", SAGE, {**real, **(files or {})}))


class Files(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.cut_short, self.stalled = [], None, None
        self.reached, self.released = threading.Event(), threading.Event()
        self.files = {
            "simple/triton-windows/": f'<!DOCTYPE html><a href="/{TRITON_FILE}">{TRITON_FILE}</a>'.encode(),
            # Under another folder name, so that the borrowed Triton runs the kernel.
            TRITON_FILE: archive(distribution("triton_windows", TRITON, {"triton_files/new.py": ""})),
            SAGE_FILE: sage_wheel(),
            "headers.zip": archive(HEADERS),
        }
        self.hashes = {}

    def handle_error(self, *_):
        """Some clients are interrupted on purpose."""

    def hash_of(self, name):
        return self.hashes.get(name, hashlib.sha256(self.files.get(name, b"")).hexdigest())


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(405)

    def do_GET(self):
        name, server = self.path[1:], self.server
        server.requests.append(name)
        if name == server.stalled:
            server.reached.set()
            server.released.wait()
        if name not in server.files:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Type", "text/html" if name.endswith("/") else "application/zip")
        self.send_header("Content-Length", str(len(server.files[name])))
        self.end_headers()
        self.wfile.write(server.files[name][: 100 if name == server.cut_short else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def files():
    with Files() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


class Setup:
    """A Python with a plain Triton, SageAttention 1 and no headers, as a failed attempt by hand leaves it."""

    def __init__(self, folder, files, hidden=()):
        self.files, self.environment = files, Environment(folder / "Jörg's 环境 (1)", ["triton-*", *hidden])
        self.site, self.folder = self.environment.site, self.environment.folder
        earlier = {
            **distribution("triton", "3.1.0", {"triton_files/old.py": ""}),
            **distribution("sageattention", "1.0.6", {"sageattention/__init__.py": "old = True"}),
            **distribution("bystander", "1.0", {"bystander/__init__.py": ""}),
        }
        zipfile.ZipFile(io.BytesIO(archive(earlier))).extractall(self.site)
        (self.folder / "include" / "cpython").mkdir(parents=True)
        (self.folder / "include" / "cpython" / "code.h").write_text("the user's")
        self.before = self.environment.contents()
        index = f"{files.url}/simple"
        self.variables = {
            "PIP_CONFIG_FILE": "/dev/null", "PIP_INDEX_URL": index, "PIP_EXTRA_INDEX_URL": None, "PIP_FIND_LINKS": None,
            "PIP_NO_CACHE_DIR": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1", "no_proxy": "127.0.0.1",
            "UV_DEFAULT_INDEX": index, "UV_NO_CONFIG": "1", "UV_NO_CACHE": "1",
        }  # fmt: skip

    def command(self, *arguments):
        hashes = map(self.files.hash_of, ("headers.zip", SAGE_FILE))
        script = Path(__file__).with_name("on_pretend_windows.py")
        return [*AS_A_USER, self.environment.python, script, self.files.url, *hashes, *arguments]

    def install(self, *arguments, **options):
        return run(*self.command(*arguments), **{**self.variables, **options})

    def start(self):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        return subprocess.Popen(self.command("--yes"), env=variables(**self.variables), **pipes)

    def assert_fails_cleanly(self, cause, **options):
        status, output = self.install("--yes", **options)
        assert status == 1 and cause in output and UNDONE in output and "Traceback" not in output, output
        assert self.environment.contents() == self.before
        return output

    def versions(self):
        return {path.stem for path in self.site.glob("*.dist-info")}


@pytest.fixture
def setup(tmp_path, files):
    return Setup(tmp_path, files)


def test_it_installs_runs_the_kernels_and_is_safe_to_run_twice(setup, files):
    status, output = setup.install(typed=b"y\n")
    assert status == 0, output
    assert output.index("in place of triton 3.1.0") < output.index("Install? [y/N]") < output.index("Fetching")
    assert "triton_int8: it passed its self-test" in output and "sage: it passed its self-test" in output
    assert setup.versions() == {f"triton_windows-{TRITON}", f"sageattention-{SAGE}", "bystander-1.0"}
    after = setup.environment.contents()
    assert [path.name for path in (setup.site / "triton_files").glob("*.py")] == ["new.py"]
    assert after["include/Python.h"] == after["libs/python3.lib"] == b"new"
    assert after["include/cpython/code.h"] == b"the user's"
    assert not any(".sagepatch" in path or path.endswith("README") for path in after)

    files.requests.clear()
    status, output = setup.install("--yes")
    assert status == 0 and "triton_int8: it passed its self-test" in output, output
    assert setup.environment.contents() == after and not files.requests


@pytest.mark.parametrize(("arguments", "typed", "status"), [(["--dry-run"], b"y\n", 0), ([], b"n\n", 1), ([], b"", 1)])
def test_without_consent_it_shows_the_plan_and_touches_nothing(setup, files, arguments, typed, status):
    found, output = setup.install(*arguments, typed=typed)
    assert found == status and f"Install triton-windows {TRITON}" in output, output
    assert setup.environment.contents() == setup.before and not files.requests


@pytest.mark.parametrize(("asked_for", "shown"), [("3.8.0", "3.8.*"), ("", "(the newest)")])
def test_a_newer_torch_keeps_a_triton_only_if_it_passes_the_trial(setup, files, asked_for, shown):
    newer = {"PRETEND_TORCH": f"2.17.0,{asked_for}"}
    sound = files.files[TRITON_FILE]
    unfit = {"triton/__init__.py": "raise ImportError('for another torch')"}
    files.files[TRITON_FILE] = archive(distribution("triton_windows", TRITON, unfit))
    assert f"Install triton-windows {shown}," in setup.assert_fails_cleanly("for another torch", **newer)
    files.files[TRITON_FILE] = sound
    status, output = setup.install("--yes", "--no-sage", **newer)
    assert status == 0 and f"triton_windows-{TRITON}" in setup.versions(), output


def test_uv_serves_where_there_is_no_pip_and_sage_can_be_left_out_after_it_fails(tmp_path, files):
    setup = Setup(tmp_path, files, hidden=["pip", "pip-*"])
    del files.files[SAGE_FILE]
    status, output = setup.install(typed=b"y\ny\n", PATH=f"{packaging_tool('uv').parent}:/usr/bin")
    assert status == 0 and "404" in output and "Install the rest, without sageattention?" in output, output
    assert setup.versions() == {f"triton_windows-{TRITON}", "sageattention-1.0.6", "bystander-1.0"}
    assert (setup.site / f"triton_windows-{TRITON}.dist-info" / "INSTALLER").read_text().strip() == "uv"


def test_with_neither_pip_nor_uv_it_uses_the_pip_inside_python(tmp_path, files):
    setup = Setup(tmp_path, files, hidden=["pip", "pip-*"])
    del files.files[SAGE_FILE]  # It stops once Triton has been fetched.
    setup.assert_fails_cleanly("404", PATH="/usr/bin")
    assert TRITON_FILE in files.requests


def test_a_package_tool_that_cannot_be_started(tmp_path, files):
    (broken := tmp_path / "uv").write_bytes(b"not a program")
    broken.chmod(0o755)
    setup = Setup(tmp_path, files, hidden=["pip", "pip-*"])
    setup.assert_fails_cleanly("uv could not be started", PATH=f"{tmp_path}:/usr/bin:/bin")


@pytest.mark.parametrize(("name", "cause"), [(TRITON_FILE, "could not be fetched"), (SAGE_FILE, "--no-sage")])
def test_a_broken_download(setup, files, name, cause):
    files.cut_short = name
    assert "Check the connection" in setup.assert_fails_cleanly(cause, PIP_RESUME_RETRIES="0")


def test_a_wrong_hash(setup, files):
    files.hashes[SAGE_FILE] = files.hash_of(SAGE_FILE)
    files.files[SAGE_FILE] = sage_wheel({"sageattention/extra.py": ""})
    setup.assert_fails_cleanly(f"not {files.hashes[SAGE_FILE]}")


def test_an_archive_that_climbs_out_of_its_folder(setup, files):
    files.hashes["headers.zip"] = ""
    files.files["headers.zip"] = archive({**HEADERS, "include/../../../../escaped.h": ""})
    setup.assert_fails_cleanly("points outside its folder")


def test_a_wheel_that_would_overwrite_another_package(setup, files):
    files.files[SAGE_FILE] = sage_wheel({"bystander/__init__.py": "changed"})
    setup.assert_fails_cleanly("belongs to bystander")


@pytest.mark.parametrize("part", ["site-packages", "include"])
def test_a_read_only_folder(setup, part):
    """`include` is written last, when both packages have been replaced."""
    folder = setup.site if part == "site-packages" else setup.folder / part
    folder.chmod(0o555)
    assert f"{part}/" in setup.assert_fails_cleanly("cannot be changed (Permission denied)")


def test_a_kernel_that_crashes(setup, files):
    files.files[SAGE_FILE] = sage_wheel({"sageattention/__init__.py": "import os; os.abort()"})
    setup.assert_fails_cleanly("Backend `sage` failed: it crashed the process")


def test_a_second_installer_is_turned_away_and_a_change_to_torch_is_noticed(setup, files):
    files.stalled = "headers.zip"
    with setup.start() as first:
        assert files.reached.wait(120)
        status, output = setup.install("--yes")
        (torch := setup.site / "torch-9.0.dist-info").mkdir()
        files.released.set()
        first_output = first.communicate()[0]
    assert status == 1 and "Another installer is at work" in output
    assert first.returncode == 1 and "torch changed while this ran" in first_output
    torch.rmdir()  # Not the installer's change, so not for it to undo.
    assert setup.environment.contents() == setup.before


def test_ctrl_c_during_a_download(setup, files):
    files.stalled = SAGE_FILE
    with setup.start() as installer:
        assert files.reached.wait(120)
        installer.send_signal(signal.SIGINT)
        output = installer.communicate()[0]
    assert installer.returncode == 130 and UNDONE in output and "Traceback" not in output
    assert setup.environment.contents() == setup.before


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL"])
def test_an_interruption_with_everything_in_place(setup, ending):
    with setup.start() as installer:
        assert any(line.startswith("Compiling") for line in installer.stdout)
        assert f"sageattention-{SAGE}" in setup.versions()
        installer.send_signal(getattr(signal, ending))
        installer.communicate()
    if ending == "SIGKILL":
        killed = setup.environment.contents()
        assert "would be undone" in setup.install("--dry-run")[1] and setup.environment.contents() == killed
        assert "An earlier run did not finish" in setup.install(typed=b"n\n")[1]
    assert setup.environment.contents() == setup.before


@pytest.mark.parametrize(("encoding", "message"), [("cp850", "Zugriff für Jörg verweigert"), ("gbk", "拒绝访问")])
def test_a_tool_and_a_console_in_a_code_page(tmp_path, files, encoding, message):
    setup = Setup(tmp_path, files, hidden=["pip", "pip-*"])
    (tmp_path / "uv").write_bytes(b"#!/bin/sh\necho 'error 5: " + message.encode(encoding) + b"'\nexit 1\n")
    (tmp_path / "uv").chmod(0o755)
    setup.assert_fails_cleanly("error 5: ", PATH=f"{tmp_path}:/usr/bin", PYTHONIOENCODING=encoding)
