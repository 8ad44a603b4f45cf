"""The copy as files: where it may go, that it appears whole or not at all, and what it records."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from layerproof import api
from layerproof.core.errors import CannotRunError, UsageError
from layerproof.pipeline.commands import check
from layerproof.repair import RECORD, RepairRun
from layerproof.repair.copy import writer
from layerproof.repair.copy.content import Content, Segment
from layerproof.repair.copy.draft import Draft
from layerproof.repair.copy.writer import Staging
from layerproof.selftest.faults import config
from tests.support.checkpoints import CHECKPOINTS, QUANTISED, copy_of, source_of
from tests.support.repairs import files_in, planted, records_in, repaired, settings_for

MODEL = CHECKPOINTS / "llama-ct"


def draft_of(folder, to):
    return Draft(to, {path.name: Content([Segment(str(path), 0, path.stat().st_size)]) for path in folder.iterdir()})


def write(folder, to):
    with Staging(to).held() as staging:
        staging.write(draft_of(folder, to))
        staging.publish()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*QUANTISED, "llama-bf16", "../exports/llama-torchao", "../exports/llama-ct-quip"])
def test_a_healthy_checkpoint_is_copied_unchanged(name, tmp_path):
    source = source_of(name.rpartition("/")[2])
    report = RepairRun(str(CHECKPOINTS / name), tmp_path / "copy", settings_for(source)).write()
    assert (report.verdict, report.repair.changes) == ("pass", [])
    assert files_in(tmp_path / "copy") == files_in(CHECKPOINTS / name)


def test_a_hub_caches_links_become_files_and_no_other_link_is_followed(tmp_path):
    blobs, snapshot, private = copy_of("llama-ct", tmp_path), tmp_path / "snapshot", tmp_path / "private"
    (blobs / "README.md").write_text("A model.")
    (snapshot / ".git").mkdir(parents=True)
    (snapshot / ".git/HEAD").write_text("")
    private.write_text("not the model's")
    for path in (*blobs.iterdir(), private):
        (snapshot / path.name).symlink_to(path)
    (tmp_path / "shared").mkdir()  # where the hub keeps the large blobs of all repos
    (blobs / "model.safetensors").symlink_to((blobs / "model.safetensors").rename(tmp_path / "shared/blob"))

    copy, report = repaired(snapshot)

    assert (report.verdict, files_in(copy)) == ("pass", files_in(blobs))
    assert all(not path.is_symlink() and path.stat().st_nlink == 1 for path in copy.iterdir())


def test_the_copy_records_its_changes_and_a_second_repair_makes_none(tmp_path):
    model = planted(config.saved_from_inside_torch_compile, "llama-ct", tmp_path)
    before, original = files_in(model), check(str(model), settings_for())

    copy, report = repaired(model)
    again, second = repaired(copy)

    [record] = records_in(copy)
    assert record == report.repair.model_dump(mode="json")
    assert record["original"]["fingerprint"] == original.model.fingerprint != ""
    assert [change["rules"] for change in record["changes"]] == [["training-wrapper"]]
    checked = check(str(copy), settings_for())
    assert (report.model, report.findings, report.verdict) == (checked.model, checked.findings, "pass")
    assert (second.repair.changes, files_in(again)) == ([], files_in(copy))
    assert files_in(model) == before


@pytest.mark.slow
def test_a_later_repair_adds_its_record_to_the_first(tmp_path):
    copy, _ = repaired(planted(config.packed_layer_excluded, "llama-ct", tmp_path))
    again, report = repaired(copy, source_of("llama-ct"), bf16=["*.o_proj"])
    assert records_in(again) == [*records_in(copy), report.repair.model_dump(mode="json")]


@pytest.mark.parametrize(
    ("to", "words"),
    [
        ("llama-ct", "never changed"),
        ("llama-ct/copy", "never changed"),
        ("link/copy", "never changed"),
        ("llama-bf16/copy", "never changed"),
        (".", "not empty"),
        ("llama-ct.txt", "not a folder"),
        ("llama-ct.txt/copy", "not a folder"),
    ],
)
def test_a_folder_that_cannot_take_the_copy_is_refused(to, words, tmp_path):
    model, source = copy_of("llama-ct", tmp_path), copy_of("llama-bf16", tmp_path)
    (tmp_path / "llama-ct.txt").touch()
    (tmp_path / "link").symlink_to(model)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UsageError, match=words):
        RepairRun(str(model), tmp_path / to, settings_for(source))
    assert sorted(tmp_path.rglob("*")) == before


def test_the_report_is_not_written_into_the_model(tmp_path):
    model = copy_of("llama-ct", tmp_path)
    with pytest.raises(UsageError, match="Give --out"):
        RepairRun(str(model), tmp_path / "copy", settings_for(out=model / "report"))


@pytest.mark.slow
def test_a_dry_run_changes_nothing_and_the_report_may_lie_in_the_copy(tmp_path):
    model, copy = planted(config.packed_layer_excluded, "llama-ct", tmp_path), tmp_path / "copy"
    settings = settings_for(out=copy / "report")
    report = api.repair(model, copy, settings)
    before = files_in(tmp_path)

    planned = api.repair(model, tmp_path / "new/copy", settings, dry_run=True)

    assert "copy/report/report.json" in before
    assert (planned, files_in(tmp_path)) == (report.repair, before)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("where", ["new/below", "empty", "working directory"])
def test_a_new_or_empty_folder_takes_the_copy_and_nothing_else_is_left(where, tmp_path, monkeypatch):
    to = tmp_path / where
    if where != "new/below":
        to.mkdir(mode=0o750)
        monkeypatch.chdir(to if where == "working directory" else tmp_path)
    write(MODEL, to)
    assert files_in(to) == files_in(MODEL)
    assert list(tmp_path.rglob(".*")) == []
    assert where == "new/below" or to.stat().st_mode & 0o777 == 0o750


def test_two_repairs_do_not_write_to_one_folder(tmp_path):
    with Staging(tmp_path / "copy").held(), pytest.raises(UsageError, match="Another repair"):
        write(MODEL, tmp_path / "copy")


def test_a_disk_that_is_too_small_is_refused_before_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_cloned", lambda *_: False)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(CannotRunError, match="kB free"):
        write(MODEL, tmp_path / "copy")
    assert list(tmp_path.iterdir()) == []


def test_a_disk_that_fills_leaves_nothing(tmp_path, monkeypatch):
    """The kernel's own limit on a file's size stands in for the disk's."""
    monkeypatch.setattr(writer, "_cloned", lambda *_: False)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(CannotRunError, match=os.strerror(errno.EFBIG)):
            write(MODEL, tmp_path / "copy")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []


def test_a_file_that_needs_no_change_is_a_reflink_where_there_is_one(tmp_path, monkeypatch):
    """Few test machines have such a file system, so its call is played."""

    def clone(copy, request, original):
        assert request == writer.FICLONE
        os.write(copy, os.pread(original, 2**24, 0))

    monkeypatch.setattr(writer.fcntl, "ioctl", clone)
    monkeypatch.setattr(writer, "_write", None)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    write(MODEL, tmp_path / "copy")
    assert files_in(tmp_path / "copy") == files_in(MODEL)


def test_the_copy_is_the_same_where_the_kernel_cannot_copy(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "copy_file_range", raising=False)
    write(MODEL, tmp_path / "copy")
    assert files_in(tmp_path / "copy") == files_in(MODEL)


KILLED_AS_IT_ENDS = """
import os, signal, sys
from layerproof.cli.app import run
from layerproof.repair.copy.writer import Staging

Staging.publish = lambda self: os.kill(os.getpid(), signal.SIGKILL)
if __name__ == "__main__":
    run(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_kill_leaves_nothing_like_a_checkpoint_and_the_next_run_clears_it_away(tmp_path):
    model, parent = planted(config.packed_layer_excluded, "llama-ct", tmp_path), tmp_path / "out"
    command = ["-c", KILLED_AS_IT_ENDS, "repair", model, "--to", parent / "copy", "--device", "cpu"]

    assert subprocess.run([sys.executable, *command]).returncode == -signal.SIGKILL

    left = [path.name for path in parent.rglob("*") if path.is_file() and path.name != writer.LOCK]
    assert not (parent / "copy").exists()
    assert left
    assert all(name.endswith(".partial") for name in left)
    assert RepairRun(str(model), parent / "copy", settings_for()).write().verdict == "pass"
    assert [path.name for path in parent.iterdir()] == ["copy"]
    assert (parent / "copy" / RECORD).exists()
