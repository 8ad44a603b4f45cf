"""What `trigger`, `deploy` and `up` do with mistakes, and what `trigger` makes of each way that a run can end."""

import os
import socket
import subprocess
import sys

import pytest
from prefect.client.schemas.objects import State
from prefect.settings import PREFECT_API_URL, temporary_settings

from layerproof.cli.app import run
from layerproof.service.verdicts import errors_of, exit_code
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.ports import free_port

MODEL = str(CHECKPOINTS / "llama-ct")


@pytest.fixture
def refused(capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # or `up` would change this process's handlers

    def refused(*arguments, url=None, code=2):
        with temporary_settings({PREFECT_API_URL: url}):
            assert run(list(map(str, arguments))) == code
        return "".join(capsys.readouterr())

    return refused


@pytest.mark.parametrize("command", [["deploy"], ["trigger", MODEL]])
def test_no_server(refused, command):
    assert "PREFECT_API_URL is not set" in refused(*command)
    url = f"http://127.0.0.1:{free_port()}/api"
    assert f"No answer from the Prefect server at {url}" in refused(*command, url=url, code=3)


def test_validate_refuses_a_mistyped_engine_before_it_asks_for_a_server(refused, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", url := f"http://127.0.0.1:{free_port()}/api")
    assert "is not a program" in refused("validate", MODEL, "--engine-python", tmp_path / "pyton", url=url)


@pytest.mark.slow
def test_validate_goes_to_the_server_that_a_project_file_names(tmp_path):
    url = f"http://127.0.0.1:{free_port()}/api"
    (tmp_path / "prefect.toml").write_text(f'api.url = "{url}"')
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    environment["PREFECT_HOME"] = str(tmp_path / "prefect-home")
    command = [sys.executable, "-m", "layerproof", "validate", MODEL, "--stages", "structure"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, url in done.stderr) == (3, True)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["/no/such/folder"], "There is no folder"),
        ([CHECKPOINTS / "recipes"], "no safetensors file"),
        ([MODEL, "--trust-remote-code"], "trust_remote_code loads code"),
        ([MODEL, "--linear-kernel", "my.module"], "kernels.linear loads code"),
        ([MODEL, "--timeout", 0], "--timeout"),
    ],
)
def test_trigger_refuses_before_it_asks_the_server(refused, arguments, said):
    assert said in refused("trigger", *arguments)


@pytest.mark.parametrize("command", ["deploy", "up"])
@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("repo: []", "Did you mean 'repos'?"),
        ("nightly: [{model: acme/m, cron: every night}]", "'every night'"),
        ("nightly: [{model: acme/m, timezone: Mars/Olympus}]", "'Mars/Olympus'"),
        ("nightly: [{model: just-a-name}]", "just-a-name"),
    ],
)
def test_a_bad_watch_list_is_refused_before_any_server_is_touched(refused, tmp_path, home, command, text, said):
    (tmp_path / "watch.yaml").write_text(text)
    assert said in refused(command, "--watch", tmp_path / "watch.yaml")
    assert not list(home.rglob("*.log"))


def test_up_refuses_a_bad_worker_config(refused, tmp_path, monkeypatch):
    (tmp_path / "worker.yaml").write_text("devise: cpu")
    monkeypatch.setenv("LAYERPROOF_CONFIG", str(tmp_path / "worker.yaml"))
    assert "Did you mean 'device'?" in refused("up", "--port", 0)


def test_up_on_a_port_that_is_taken(refused):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Give another --port" in refused("up", "--port", taken.getsockname()[1])


@pytest.mark.parametrize(
    ("kind", "name", "message", "code"),
    [
        ("COMPLETED", "Completed", "PASS  acme/m   0 errors, 0 warnings   3 s", 0),
        ("FAILED", "Failed", "FAIL  acme/m   1 error, 0 warnings   3 s", 1),
        ("FAILED", "Misuse", "acme/m is gated.", 2),
        ("FAILED", "Incomplete", "INCOMPLETE  acme/m   0 errors, 0 warnings, mla unfinished   3 s", 3),
        ("CRASHED", "Crashed", "Its heartbeats stopped.", 3),
        ("CANCELLED", "Cancelled", None, 3),
        ("FAILED", "Failed", "Flow run encountered an exception: KeyError", 3),
        ("COMPLETED", "Completed", None, 3),  # set by hand in the UI
    ],
)
def test_only_a_verdict_is_a_pass_or_a_fail(kind, name, message, code):
    assert exit_code(State(type=kind, name=name, message=message)) == code


def test_whoever_waits_for_a_run_learns_the_cause_of_its_failure(prefect_server, tmp_path):
    from layerproof.flows.validate import validate_checkpoint
    from layerproof.settings import Settings

    folder = copy_of("llama-ct", tmp_path)
    os.truncate(folder / "model.safetensors", (folder / "model.safetensors").stat().st_size - 1)
    state = validate_checkpoint(str(folder), Settings(stages="structure"), return_state=True)
    (error,) = errors_of(state.state_details.flow_run_id)
    assert error.startswith("truncated-file: model.safetensors")


@pytest.mark.slow
def test_an_error_that_the_report_made_information_is_not_among_the_causes(prefect_server, tmp_path):
    from layerproof.flows.validate import validate_checkpoint
    from layerproof.selftest.fixture import End, Fixture
    from layerproof.settings import Settings

    model = Fixture(CHECKPOINTS / "llama-modelopt", tmp_path / "model", End.LAST)
    model.multiply(model.site("down_proj"), model.global_scale, 1024)  # structure logs it as scale-outlier
    model.write()
    settings = Settings(device="cpu", stages="structure,projections", source=str(CHECKPOINTS / "llama-bf16"))
    state = validate_checkpoint(str(model.folder), settings, return_state=True)
    assert [error.partition(":")[0] for error in errors_of(state.state_details.flow_run_id)] == ["global-scale-off"]
