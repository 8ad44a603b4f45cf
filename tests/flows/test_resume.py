"""Runs that are killed, cancelled, repeated on changed bytes, or started together."""

import contextlib
import os
import signal
import sqlite3
import sys

import psutil
import pytest

from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.flow_runs import VALIDATE, kernel_that, plant_nan_scale, processes_of, report_in, start
from tests.support.waiting import until

PROJECTION = "model.layers.1.self_attn.q_proj"
QUICK = ["--stages", "projections", "--device", "cpu"]

# `layerproof validate`, which gets SIGKILL once the work of the given name is under way.
KILLED_DURING = """
import os, signal, sys
from layerproof import progress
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


def recorded(home, query):
    with contextlib.closing(sqlite3.connect(home / "prefect" / "prefect.db")) as database:
        return database.execute(query).fetchall()


def test_after_kill_9_a_run_goes_on_and_ends_as_an_unbroken_one(
    validate, warm_device, fake_hub, home, tmp_path, monkeypatch
):
    folder = copy_of("llama-modelopt", tmp_path)
    plant_nan_scale(folder, PROJECTION)
    commit = fake_hub.push("org/model", folder)

    for work in "download", "shard", "projections":
        kill_during(work, "org/model", *QUICK)
        until(lambda: not processes_of(home))
    resumed = validate("org/model", stages="projections")

    assert resumed.client.read_flow_run(resumed.id).name == f"org/model@{commit[:7]}"
    assert resumed.stage("fetch").metrics["downloaded_bytes"] == 0
    assert resumed.stage("shard").metrics["written"] == 0
    assert "Cached" in {task.state_name for task in resumed.task_runs().values()}
    monkeypatch.setenv("LAYERPROOF_HOME", str(tmp_path / "fresh"))
    unbroken = validate("org/model", stages="projections").report
    assert unbroken.findings[0].tensors == [PROJECTION]
    assert (resumed.report.findings, resumed.report.model) == (unbroken.findings, unbroken.model)


def test_changed_bytes_are_never_served_a_cached_pass(validate, warm_device, tmp_path):
    folder = copy_of("llama-modelopt", tmp_path)
    before = validate(folder, stages="projections")
    assert before.state.is_completed()

    times = {file: file.stat() for file in folder.iterdir()}
    plant_nan_scale(folder, PROJECTION)
    for file, stat in times.items():
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = validate(folder, stages="projections")

    assert after.state.name == "Failed"
    assert after.report.findings[0].tensors == [PROJECTION]
    assert after.report.model.fingerprint != before.report.model.fingerprint
    layers = {name: task for name, task in after.task_runs().items() if name.startswith("layer ")}
    assert [name for name, task in layers.items() if task.state_name != "Cached"] == ["layer 1"]


def test_embedded_runs_share_a_home_keep_every_task_and_leave_nothing_behind(home, tmp_path):
    """One test, because the first start of a server is dear."""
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
    tasks = len(["fetch", "structure", "shard", "plan layers", "projections", "verdict"]) + shards
    assert recorded(home, "select state_type, count(*) from task_run group by 1") == [("COMPLETED", 2 * tasks)]
    assert recorded(home, "select count(*) from events where event = 'layerproof.checkpoint.pass'") == [(2,)]
    until(lambda: not processes_of(home), seconds=10)
    assert list(user.iterdir()) == []

    kill_during("shard", *command, **options)
    until(lambda: not processes_of(home))
    states = recorded(home, "select state_name from flow_run order by created")
    assert states == [("Completed",), ("Completed",), ("Crashed",)]


@pytest.mark.parametrize("cause", [signal.SIGTERM, signal.SIGINT], ids=["cancelled", "ctrl-c"])
def test_stopping_a_run_stops_its_device_process(prefect_server, home, tmp_path, cause):
    kernel, mark = kernel_that("mark.write_text(str(os.getpid())); time.sleep(3600)", tmp_path)
    command = [*VALIDATE, copy_of("llama-ct", tmp_path), *QUICK, "--linear-kernel", kernel]
    run = start(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    try:
        device_process = int(until(lambda: run.poll() or (mark.exists() and mark.read_text())))
        assert run.poll() is None, run.communicate()
        run.send_signal(cause)
        _, errors = run.communicate(timeout=120)
    finally:
        run.kill()

    assert run.returncode in (-cause, 128 + cause)
    assert "Traceback" not in errors
    assert not psutil.pid_exists(device_process)
    (flow_run,) = [found for found in prefect_server.read_flow_runs() if str(tmp_path) in str(found.parameters)]
    assert flow_run.state.is_crashed()


def test_a_run_that_ends_gives_its_device_back(validate, tmp_path):
    kernel, mark = kernel_that("mark.write_text(str(os.getpid()))", tmp_path)

    run = validate(CHECKPOINTS / "llama-ct", stages="projections", kernels={"linear": str(kernel)})

    assert run.state.is_completed()
    assert not psutil.pid_exists(int(mark.read_text()))
