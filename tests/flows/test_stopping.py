"""Ctrl-C, SIGTERM and cancellation. They reach the flow's thread, while the stages work in others."""

import os
import signal
import sys
import threading
from concurrent.futures import CancelledError
from contextlib import contextmanager

import psutil
import pytest

from layerproof.core import progress
from tests.support.checkpoints import CHECKPOINTS
from tests.support.flow_runs import VALIDATE, kernel_that, start
from tests.support.waiting import until

QUICK = ["--stages", "shard,projections", "--device", "cpu"]
SIGNALS = pytest.mark.parametrize("cause", [signal.SIGTERM, signal.SIGINT], ids=["sigterm", "ctrl-c"])

# `layerproof validate`, with one function replaced by one that leaves a mark and then runs an action.
PLANTED = """
import atexit, pathlib, pkgutil, sys, threading, time
from layerproof.__main__ import main
from layerproof.core.errors import TransientError

def planted(*_, **__):
    pathlib.Path({mark!r}).touch()
    {action}

module, _, name = {target!r}.rpartition(".")
setattr(pkgutil.resolve_name(module), name, planted)
{setup}
sys.argv.insert(1, "validate")
main()
"""
# Ends its task once Python has begun to exit, and holds the exit until that task has logged its state.
OUTLAST_THE_COMMAND = "atexit.register(threading.current_thread().join, 60); threading.main_thread().join(); 1 / 0"
# Python ends a daemon thread that asks for the GIL during its teardown, and native code then aborts the process.
STAY_IN_NATIVE_CODE = "import torch; [torch.ones(256, 256).cos().sum().item() for _ in range(10**9)]"


@pytest.fixture
def stop(prefect_server, tmp_path):
    """Signals a command once it is `ready`. It must end quietly, with no report, as Crashed."""

    def stop(command, cause, ready):
        run = start(
            [*command, "--out", tmp_path / "out"], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        )
        try:
            until(lambda: run.poll() is not None or ready(), seconds=300)
            assert run.poll() is None, run.communicate()
            run.send_signal(cause)
            _, errors = run.communicate(timeout=120)
        finally:
            run.kill()
        assert run.returncode in (-cause, 128 + cause), errors
        assert "Traceback" not in errors
        assert not (tmp_path / "out" / "report.json").exists()
        latest = prefect_server.read_flow_runs(sort="START_TIME_DESC")  # the server gives 200 at most
        (flow_run,) = [found for found in latest if str(tmp_path) in str(found.parameters)]
        assert flow_run.state.is_crashed()
        return flow_run

    return stop


@pytest.fixture
def stop_at(stop, tmp_path):
    """Signals `validate` once it has called `target`, which runs `action` instead."""

    def stop_at(target, action, cause, setup=""):
        mark, config = tmp_path / "mark", tmp_path / "config.yaml"
        config.write_text("flow: {retry_delay_seconds: 3600}")
        program = PLANTED.format(mark=str(mark), action=action, setup=setup, target=f"layerproof.stages.{target}")
        command = [sys.executable, "-c", program, CHECKPOINTS / "llama-ct", *QUICK, "--config", config]
        return stop(command, cause, mark.exists)

    return stop_at


@pytest.mark.slow
@SIGNALS
def test_stopping_a_run_stops_its_device_process(stop, tmp_path, cause):
    kernel, mark = kernel_that("mark.write_text(str(os.getpid())); time.sleep(3600)", tmp_path)

    command = [*VALIDATE, CHECKPOINTS / "llama-ct", *QUICK, "--linear-kernel", kernel]
    stop(command, cause, ready=lambda: mark.exists() and mark.read_text())

    assert not psutil.pid_exists(int(mark.read_text()))


@pytest.mark.slow
@SIGNALS
def test_a_run_stops_in_a_stalled_download(stop, fake_hub, monkeypatch, cause):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "10")  # the default. At exit, Python waits for the read to end.
    fake_hub.push("org/model", CHECKPOINTS / "llama-ct")
    fake_hub.fail("model.safetensors", stall_after=1000, times=float("inf"))

    stop([*VALIDATE, "org/model", *QUICK], cause, ready=fake_hub.stalled.is_set)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "action", "cause"),
    [
        ("shard.run", "time.sleep(3600)", signal.SIGINT),  # as when another run holds the shards' lock
        ("shard.run", "raise TransientError", signal.SIGTERM),
        ("projections.runner.measure_layer", "raise TransientError", signal.SIGINT),
        ("shard.run", OUTLAST_THE_COMMAND, signal.SIGINT),
        ("shard.run", STAY_IN_NATIVE_CODE, signal.SIGINT),
    ],
    ids=["blocked", "stage's retry", "layer's retry", "ends at exit", "in native code"],
)
def test_a_run_stops_while_a_task_waits(stop_at, target, action, cause):
    stop_at(target, action, cause)


@pytest.mark.slow
def test_a_stage_records_its_state_though_its_layers_are_abandoned(stop_at, prefect_server):
    from prefect.client.schemas.filters import FlowRunFilter

    patient = "pkgutil.resolve_name('layerproof.tasks.runner.DaemonTaskRunner').grace_seconds = 60"  # a busy machine
    run = stop_at("projections.runner.measure_layer", "raise TransientError", signal.SIGINT, setup=patient)

    def projections():
        tasks = prefect_server.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run.id]}))
        return [task.state for task in tasks if task.name == "projections" and task.state and task.state.is_final()]

    (state,) = until(projections)
    assert state.name == "Incomplete"


def test_ctrl_c_in_python_stops_the_sharding(validate, home, monkeypatch):
    from layerproof.stages import shard

    run_shard, ended = shard.run, threading.Event()

    def interrupted(context, **_):
        try:
            with pytest.raises(CancelledError), progress.track("waiting to be stopped", 1) as advance:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                until(lambda: advance(0), seconds=60)
            return run_shard(context)
        finally:
            ended.set()

    monkeypatch.setattr(shard, "run", interrupted)
    with handled(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        validate(CHECKPOINTS / "llama-ct", stages="shard,projections")

    assert ended.wait(60)
    assert not list(home.rglob("*.safetensors"))
    assert not list(home.rglob("report.json"))


def test_ctrl_c_inside_a_lock_is_not_taken_for_a_fault(validate, monkeypatch):
    class Interrupted(threading.Condition):
        def wait(self):  # as Python's own does, if Ctrl-C comes just after it has let go of the lock
            self.release()
            raise KeyboardInterrupt

    def wait(*_):
        with (condition := Interrupted()):
            condition.wait()

    monkeypatch.setattr("layerproof.flows.validate.fetch", wait)
    with pytest.raises(KeyboardInterrupt):
        validate(CHECKPOINTS / "llama-ct", stages="structure")


def test_a_fault_is_not_taken_for_the_ctrl_c_that_its_caller_is_handling(validate, monkeypatch):
    monkeypatch.setattr("layerproof.flows.validate.fetch", lambda _: threading.Lock().release())
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        run = validate(CHECKPOINTS / "llama-ct", stages="structure")

    assert (run.state.name, run.state.message) == ("Incomplete", "RuntimeError: release unlocked lock")


def test_a_cancelled_run_that_gets_a_bare_sigterm_ends_as_cancelled(deployed, prefect_server, monkeypatch):
    """A worker sends that when the run is too busy to acknowledge the cancellation within a second."""
    from prefect.runtime import flow_run
    from prefect.states import Cancelling

    def cancelled(*_):
        prefect_server.set_flow_run_state(flow_run.id, Cancelling(), force=True)
        with progress.track("waiting to be stopped", 1) as advance:
            os.kill(os.getpid(), signal.SIGTERM)
            until(lambda: advance(0), seconds=60)

    monkeypatch.setattr("layerproof.stages.structure.run", cancelled)
    with handled(signal.SIGTERM, lambda *_: None):  # Prefect passes on a SIGTERM that it takes for a crash
        run = deployed(model=str(CHECKPOINTS / "llama-ct"), settings={"stages": "structure"})

    assert prefect_server.read_flow_run(run.id).state.is_cancelled()


@contextmanager
def handled(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@pytest.mark.slow
def test_a_run_that_ends_gives_its_device_back(validate, tmp_path):
    kernel, mark = kernel_that("mark.write_text(str(os.getpid()))", tmp_path)

    run = validate(CHECKPOINTS / "llama-ct", stages="projections", kernels={"linear": str(kernel)})

    assert run.state.is_completed()
    assert not psutil.pid_exists(int(mark.read_text()))
