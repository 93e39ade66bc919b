"""Carries a plan out: fetch everything, then move it into place, then prove it, or else undo it."""

import contextlib
import csv
import importlib.metadata
import re
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ..errors import CommandError
from ..machine import has_headers, header_folders
from ..packages.plan import Package, Plan
from ..probing import probe
from ..shell import own_command
from .fetching import stage_headers, stage_package
from .transaction import Transaction, transaction

OWN_KERNEL = "triton_int8"


class OptionalPackageError(CommandError):
    """The rest of the plan may well work without this package."""

    def __init__(self, package: Package, cause: CommandError) -> None:
        super().__init__(f"{cause}\nTo go without {package.name}, add {package.skipped_by}.")
        self.package = package


def site_folder() -> Path:
    return Path(sysconfig.get_path("platlib"))


def carry_out(plan: Plan) -> None:
    torch_before = _torch_on_disk()
    with changing() as changes:
        staged = {package: changes.folder / str(number) for number, package in enumerate(plan.packages)}
        for package, folder in staged.items():
            print(f"Fetching {package} ...", flush=True)
            with _blaming(package):
                stage_package(package, folder)
        if plan.headers:
            print("Fetching Python's headers ...", flush=True)
            stage_headers(plan.headers, changes.folder / "headers", header_folders())
        for package, folder in staged.items():
            with _blaming(package):
                _place_package(package, folder, changes)
        if plan.headers:
            _place_headers(changes.folder / "headers", changes)
        if _torch_on_disk() != torch_before:
            raise CommandError("torch changed while this ran. Let the other installer finish, then run this again.")
        run_kernels(plan)


@contextlib.contextmanager
def changing() -> Iterator[Transaction]:
    try:
        with transaction(site_folder()) as changes:
            yield changes
    except OSError as error:
        raise CommandError(
            f"{error.filename2 or error.filename or site_folder()} cannot be changed ({error.strerror or error}). "
            "Close ComfyUI, check that the disk has room and that you may write there, then run this again."
        ) from error


def run_kernels(plan: Plan) -> None:
    """With empty caches, so that the compiler really runs, and a failed trial leaves no mark."""
    print("Compiling and running a kernel ...", flush=True)
    by_backend = {package.backend: package for package in plan.packages}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        answers = probe([*{OWN_KERNEL: None, **by_backend}], {"SAGEPATCH_CACHE": empty, "TRITON_CACHE_DIR": empty})
    for name, answer in answers.items():
        if answer.state != "works":
            cause = "\n".join(filter(None, (f"Backend `{name}` failed: {answer.reason}.", answer.facts.get("output"))))
            with _blaming(by_backend.get(name)):
                raise CommandError(f"{cause}\nFor the state of this machine, run: {own_command('doctor')}")
        print(f"  {name}: {answer.reason}")


@contextlib.contextmanager
def _blaming(package: Package | None) -> Iterator[None]:
    try:
        yield
    except CommandError as error:
        if package and package.skipped_by:
            raise OptionalPackageError(package, error) from error
        raise


def _place_package(package: Package, staged: Path, changes: Transaction) -> None:
    site, owners = site_folder(), _owners()
    replaced = {package.name, *package.replaces}
    incoming = {entry.name for entry in staged.iterdir()}
    for entry in sorted(incoming | {entry for entry, names in owners.items() if names & replaced}):
        if others := owners.get(entry, set()) - replaced:
            raise CommandError(
                f"Installing {package.name} would change {site / entry}, which belongs to {min(others)}. "
                "If you do not need that package, uninstall it and run this again."
            )
        if (site / entry).exists():
            changes.set_aside(site / entry)
        if entry in incoming:
            changes.add(staged / entry, site / entry)


def _owners() -> dict[str, set[str]]:
    """For each entry of site-packages, the distributions that have files in it."""
    owners: dict[str, set[str]] = {}
    for info in site_folder().glob("*.*-info"):
        name = re.sub(r"[_.]+", "-", info.stem.partition("-")[0]).lower()
        entries = {info.name}
        with contextlib.suppress(OSError), (info / "RECORD").open(encoding="utf-8", errors="replace") as record:
            entries |= {
                PurePosixPath(row[0].replace("\\", "/")).parts[0] for row in csv.reader(record) if row and row[0]
            }
        # A record also names scripts, outside site-packages, and bytecode in a folder that all share.
        for entry in entries - {"..", "/", "__pycache__", "bin", "Scripts"}:
            if ":" not in entry:
                owners.setdefault(entry, set()).add(name)
    return owners


def _place_headers(staged: Path, changes: Transaction) -> None:
    for name, folder in header_folders().items():
        if (staged / name).exists():
            changes.add(staged / name, folder)
    if not has_headers():
        raise CommandError(
            "The archive lacks Python.h or this Python's import library. "
            "Copy the folders `include` and `libs` from a full install of this Python version."
        )


def _torch_on_disk() -> list[tuple[object, ...]]:
    """Changes with any install, removal or upgrade of torch."""
    found: list[tuple[object, ...]] = []
    for torch in importlib.metadata.distributions(name="torch"):
        version = Path(str(torch.locate_file("torch/version.py")))
        found.append((version, torch.read_text("RECORD"), version.exists() and version.read_bytes()))
    return found
