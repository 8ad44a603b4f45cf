"""When a checkpoint gets another run, from the watcher or from `trigger`, and when it does not."""

import json
import logging
import shutil
from pathlib import Path

import httpx
import pytest
from prefect.states import Completed

from layerproof.cli.app import run as command
from layerproof.report.files import write_files
from layerproof.report.headline import headline
from layerproof.service import attempts
from layerproof.service.attempts import MAX_ATTEMPTS
from layerproof.service.watcher.state import state_file
from tests.support.checkpoints import CHECKPOINTS
from tests.support.reports import report_of, stage

HEALTHY = CHECKPOINTS / "llama-ct"
# Never edit these: release 0.1.0 wrote them, watching the list in the second against a real server.
RELEASED_STATE, RELEASED_RUNS = (Path(__file__).parent / f"watcher/release-0.1.0-{x}.json" for x in ("state", "runs"))


@pytest.fixture
def step(watching):
    return shutil.copytree(HEALTHY, watching.drop / "step-1")


def lose_state():
    shutil.rmtree(state_file().parent)


@pytest.mark.parametrize("ending", ["crashed", "incomplete"])
@pytest.mark.parametrize("meanwhile", [lambda: None, lose_state], ids=["state kept", "state lost"])
def test_an_unfinished_run_is_tried_again_a_bounded_number_of_times(watching, step, ending, meanwhile):
    counts = []
    for _ in range(MAX_ATTEMPTS + 1):
        runs = watching.poll()
        counts.append(len(runs))
        watching.end(runs[-1], ending)
        meanwhile()
    assert counts == [1, 2, 3, 3]


def test_a_missing_source_holds_up_no_run(watching, step, tmp_path):
    watching.watch(folders=[{"folder": "drop", "source": "./not-yet"}])
    assert [run.parameters["settings"] for run in watching.poll()] == [{"source": str(tmp_path / "not-yet")}]


def test_the_last_attempt_waits_until_all_of_the_source_is_there(watching, step, tmp_path):
    watching.watch(folders=[{"folder": "drop", "source": "./late"}])
    for _ in range(MAX_ATTEMPTS):
        watching.end(watching.poll()[-1], "incomplete")
    shutil.copytree(CHECKPOINTS / "llama-bf16", tmp_path / "late", ignore=shutil.ignore_patterns("config.json"))
    assert len(watching.poll()) == MAX_ATTEMPTS - 1
    shutil.copy(CHECKPOINTS / "llama-bf16/config.json", tmp_path / "late")
    watching.end(watching.poll()[-1], "incomplete")
    assert len(watching.poll()) == MAX_ATTEMPTS


@pytest.mark.parametrize("is_own", [True, False])
def test_trigger_leaves_in_out_only_the_report_of_the_run_that_it_gives(watching, step, tmp_path, is_own):
    arguments, report = ["trigger", str(step), "--out", str(tmp_path / "out")], report_of(stage("structure"))
    command(arguments)
    [run] = watching.runs()
    if is_own:
        watching.client.set_flow_run_state(run.id, Completed(message=headline(report)), force=True)
    else:
        watching.end(run, "fail")
    write_files(report, tmp_path / "out")
    assert command([*arguments, "--wait"]) == (0 if is_own else 1)
    assert (tmp_path / "out/report.json").exists() == is_own


@pytest.mark.parametrize(("ending", "is_shown"), [("fail", True), ("pass", False)])
def test_trigger_does_not_print_an_error_that_a_later_stage_overruled(watching, step, capsys, ending, is_shown):
    [run] = watching.poll()
    logged = {"name": "layerproof", "level": logging.ERROR, "message": "engine-refuses: It would not load."}
    watching.client.create_logs([logged | {"flow_run_id": str(run.id), "timestamp": run.created.isoformat()}])
    watching.end(run, ending)
    command(["trigger", str(step), "--wait"])
    assert ("error  engine-refuses" in capsys.readouterr().out) == is_shown


@pytest.mark.slow
def test_a_source_that_keeps_changing_does_not_lift_the_bound(watching, step, tmp_path):
    source = shutil.copytree(CHECKPOINTS / "llama-bf16", tmp_path / "source")
    watching.watch(folders=[{"folder": "drop", "source": str(source)}])
    for _ in range(MAX_ATTEMPTS + 1):
        watching.end(watching.poll()[-1], "crashed")
        (source / "config.json").write_text((source / "config.json").read_text() + " ")
    assert len(watching.runs()) == MAX_ATTEMPTS


@pytest.mark.parametrize("endings", ["", "pass", "fail", "misuse", "cancelled", "running cancelling crashed"])
def test_any_other_run_stands(watching, step, endings):
    watching.end(*watching.poll(), *endings.split())
    assert command(["trigger", str(step)]) == 0
    assert len(watching.poll()) == 1


@pytest.mark.parametrize("ending", ["crashed", "incomplete"])
def test_trigger_gets_a_new_run_after_an_unfinished_one_and_the_watcher_shares_it(watching, step, ending):
    watching.end(*watching.poll(), ending)
    for _ in range(2):
        command(["trigger", str(step)])
    assert [run.state_name for run in watching.poll()] == [ending.title(), "Scheduled"]


@pytest.mark.slow
def test_trigger_is_not_bounded(watching, step, monkeypatch):
    monkeypatch.setattr(attempts, "PAGE", 2)
    for _ in range(5):
        command(["trigger", str(step)])
        watching.end(watching.runs()[-1], "crashed")
    assert len(watching.poll()) == 5


def test_an_upgrade_gives_trigger_a_new_run_and_the_watcher_none(watching, step, monkeypatch):
    watching.end(*watching.poll(), "pass")
    monkeypatch.setattr(attempts, "__version__", "99.0")
    lose_state()
    assert len(watching.poll()) == 1
    for flags, runs in (([], 2), ([], 2), (["--force"], 3), ([], 3)):
        command(["trigger", str(step), *flags])
        assert len(watching.runs()) == runs


def test_what_the_release_stored_repeats_no_run(watching, fake_hub):
    released = json.loads(RELEASED_RUNS.read_text())
    watching.watch(**released["watch_list"])
    for repo, checkpoint in released["repos"].items():
        fake_hub.push(repo, CHECKPOINTS / checkpoint)
    shutil.copy(RELEASED_STATE, state_file())
    assert watching.poll() == []

    lose_state()
    for stored, ending in zip(released["runs"], ("pass", "incomplete"), strict=True):
        watching.end(watching.client.create_flow_run_from_deployment(watching.deployment, **stored), ending)
    assert len(watching.poll()) == len(watching.poll()) == 2


def test_runs_are_queued_in_natural_order(watching):
    for name in ("step-10", "step-100", "step-9"):
        shutil.copytree(HEALTHY, watching.drop / name)
    assert [run.name for run in watching.poll()] == ["drop/step-9", "drop/step-10", "drop/step-100"]


@pytest.mark.slow
def test_a_step_that_is_ready_waits_for_an_earlier_one_that_is_settling(watching):
    from layerproof.flows.watch import watch_checkpoints
    from layerproof.service.watcher.state import editing_state

    watching.watch(settle_seconds=1, folders=[{"folder": "drop"}])
    later = shutil.copytree(HEALTHY, watching.drop / "step-10")
    assert watching.poll() == []
    with editing_state() as state:
        state.checkpoints[str(later)].since = state.checkpoints[str(later)].since.replace(year=2020)
    shutil.copytree(HEALTHY, watching.drop / "step-9")
    assert watch_checkpoints(str(watching.file), return_state=True).message == "2 started"
    assert [run.name for run in watching.runs()] == ["drop/step-9", "drop/step-10"]


@pytest.mark.parametrize("flags", [[], ["--force"]])
def test_trigger_outlasts_another_servers_503s_and_makes_one_run(watching, step, monkeypatch, flags):
    send, refusals = httpx.HTTPTransport.handle_request, iter(range(8))

    def busy(transport, request):
        if not request.url.path.endswith("create_flow_run"):
            return send(transport, request)
        if next(refusals) == 7:  # the run is made, and even that answer is lost
            send(transport, request).close()
        return httpx.Response(503)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", busy)
    monkeypatch.setattr("layerproof.service.client.BUSY_PAUSE_SECONDS", 0)
    assert command(["trigger", str(step), *flags]) == 0
    assert len(watching.runs()) == 1
