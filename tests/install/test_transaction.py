"""Wherever a change or its undoing is cut short, the next run restores the folder. And what an archive may name."""

import itertools
import shutil
import zipfile
from pathlib import Path

import pytest
from install.scratch import contents

from sagepatch.cli.errors import CommandError
from sagepatch.cli.install.fetching import stage_headers
from sagepatch.cli.install.transaction import FOLDER_NAME, Transaction, transaction
from sagepatch.cli.packages.catalogue import Download


class Killed(BaseException):
    pass


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{folder.name}/{name}")


def change_then_undo(site):
    write(staged := site / FOLDER_NAME / "staged", "triton/new.py", "fresh.py", "include/Python.h", "include/own.h")
    changes = Transaction(site / FOLDER_NAME)
    changes.set_aside(site / "triton")
    changes.set_aside(site / "old.dist-info")
    for name in ("triton", "fresh.py", "include"):
        changes.add(staged / name, site / name)
    changes.undo()


def test_a_kill_before_any_one_step_is_undone_by_the_next_run(tmp_path, monkeypatch):
    steps = [(Path, "rename"), (Path, "replace"), (Path, "unlink"), (shutil, "move"), (shutil, "rmtree")]
    states = set()
    for fatal in itertools.count():
        write(site := tmp_path / str(fatal) / "site", "triton/old.py", "old.dist-info/RECORD", "include/own.h")
        before, counter = contents(site), itertools.count()

        def mortal(step, fatal=fatal, counter=counter):
            def call(*arguments, **options):
                if next(counter) == fatal:
                    raise Killed
                return step(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for owner, name in steps:
                patch.setattr(owner, name, mortal(getattr(owner, name)))
            try:
                change_then_undo(site)
                break
            except Killed:
                states.add(frozenset(name for name in contents(site) if not name.startswith(FOLDER_NAME)))
        with transaction(site):
            pass
        assert contents(site) == before, f"killed before step {fatal}"
    assert len(states) >= 6


@pytest.mark.parametrize(
    "name",
    ["../x.h", "include/../../x.h", "include\\..\\..\\x.h", "include/.. /x.h", "/x.h", "C:/x.h", "include/C:x.h"],
)
def test_names_that_leave_the_folder_are_refused(tmp_path, name):
    with zipfile.ZipFile(source := tmp_path / "source.zip", "w") as archive:
        archive.writestr("include/Python.h", "")
        archive.writestr(name, "")
    (tmp_path / "work").mkdir()
    with pytest.raises(CommandError, match="points outside"):
        stage_headers(Download(source.as_uri()), tmp_path / "work" / "headers", ["include"])
    assert not list(tmp_path.rglob("*.h"))


def test_a_login_page_in_place_of_an_archive_without_a_hash(tmp_path):
    (source := tmp_path / "source.zip").write_text("<html>Please log in</html>")
    (tmp_path / "work").mkdir()
    with pytest.raises(CommandError, match="not a whole archive"):
        stage_headers(Download(source.as_uri()), tmp_path / "work" / "headers", ["include"])
