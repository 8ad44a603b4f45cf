"""Runs that are killed, repeated on changed bytes, or started together."""

import os
import signal
import sys

import pytest

from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.flow_runs import VALIDATE, plant_nan_scale, processes_of, recorded, report_in, start
from tests.support.waiting import until

pytestmark = pytest.mark.slow

PROJECTION = "model.layers.1.self_attn.q_proj"
QUICK = ["--stages", "shard,projections", "--device", "cpu"]

# `layerproof validate`, which gets SIGKILL once the work of the given name is under way.
KILLED_DURING = """
import os, signal, sys
from layerproof.core import progress
from layerproof.cli.app import run

def kill(update):
    if update.label.startswith(sys.argv[1]) and update.done:
        os.kill(os.getpid(), signal.SIGKILL)

with progress.listening(kill):
    run(["validate", *sys.argv[2:]])
"""


def kill_during(label, *arguments, **options):
    killed = start([sys.executable, "-c", KILLED_DURING, label, *arguments], **options)
    _, errors = killed.communicate()
    assert killed.returncode == -signal.SIGKILL, errors


def test_after_kill_9_a_run_goes_on_and_ends_as_an_unbroken_one(
    validate, warm_device, fake_hub, home, tmp_path, monkeypatch
):
    folder = copy_of("llama-modelopt", tmp_path)
    plant_nan_scale(folder, PROJECTION)
    commit = fake_hub.push("org/model", folder)

    for work in "download", "shard", "projections":
        kill_during(work, "org/model", *QUICK)
        until(lambda: not processes_of(home))
    resumed = validate("org/model", stages="shard,projections")

    assert resumed.client.read_flow_run(resumed.id).name == f"org/model@{commit[:7]}"
    assert resumed.stage("fetch").metrics["downloaded_bytes"] == 0
    assert resumed.stage("shard").metrics["written"] == 0
    assert "Cached" in {task.state_name for task in resumed.task_runs().values()}
    monkeypatch.setenv("LAYERPROOF_HOME", str(tmp_path / "fresh"))
    unbroken = validate("org/model", stages="shard,projections").report
    assert unbroken.findings[0].tensors == [PROJECTION]
    assert (resumed.report.findings, resumed.report.model) == (unbroken.findings, unbroken.model)


def test_changed_bytes_are_never_served_a_cached_pass(validate, warm_device, tmp_path):
    folder = copy_of("llama-modelopt", tmp_path)
    before = validate(folder, stages="shard,projections")
    assert before.state.is_completed()

    times = {file: file.stat() for file in folder.iterdir()}
    plant_nan_scale(folder, PROJECTION)
    for file, stat in times.items():
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = validate(folder, stages="shard,projections")

    assert after.state.name == "Failed"
    assert after.report.findings[0].tensors == [PROJECTION]
    assert after.report.model.fingerprint != before.report.model.fingerprint
    layers = {name: task for name, task in after.task_runs().items() if name.startswith("layer ")}
    assert [name for name, task in layers.items() if task.state_name != "Cached"] == ["layer 1"]


def test_embedded_runs_share_a_home_keep_every_task_and_leave_nothing_behind(home, tmp_path):
    """One test, because the first start of a server is slow."""
    user = tmp_path / "user"
    user.mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    options = {"env": environment | {"HOME": str(user)}, "cwd": user}
    command = [CHECKPOINTS / "llama-ct", *QUICK]

    runs = [start([*VALIDATE, *command, "--out", tmp_path / name], **options) for name in "ab"]
    for run in runs:
        out, errors = run.communicate()
        assert (run.returncode, out.split()[0]) == (0, "PASS"), errors
        assert all(" of " in line for line in errors.splitlines()), errors  # progress, and nothing else

    first, second = report_in(tmp_path / "a"), report_in(tmp_path / "b")
    assert (first["model"], first["projections"]) == (second["model"], second["projections"])
    shards = next(stage["metrics"]["shards"] for stage in first["stages"] if stage["name"] == "shard")
    tasks = len(["fetch", "structure", "shard", "projections", "verdict"]) + shards
    assert recorded(home, "select state_type, count(*) from task_run group by 1") == [("COMPLETED", 2 * tasks)]
    assert recorded(home, "select count(*) from events where event = 'layerproof.checkpoint.pass'") == [(2,)]
    until(lambda: not processes_of(home), seconds=10)
    assert list(user.iterdir()) == []

    kill_during("shard", *command, **options)
    until(lambda: not processes_of(home))
    states = recorded(home, "select state_name from flow_run order by created")
    assert states == [("Completed",), ("Completed",), ("Crashed",)]
