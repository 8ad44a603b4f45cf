"""The flows, called from someone's own program."""

import os
import sys

import pytest

from layerproof.core.errors import CannotRunError, LayerproofError
from tests.support.checkpoints import CHECKPOINTS
from tests.support.flow_runs import processes_of, recorded, start
from tests.support.ports import free_port
from tests.support.waiting import until

MODEL, SETTINGS = str(CHECKPOINTS / "llama-ct"), {"stages": "structure"}

PROGRAM = f"""
from layerproof.api import UsageError
from layerproof.flows.kernels import check_kernels
from layerproof.flows.validate import validate_checkpoint

try:
    check_kernels({SETTINGS!r})
except UsageError:
    print(validate_checkpoint({MODEL!r}, {SETTINGS!r}).report.verdict)
"""


@pytest.fixture
def validate_checkpoint(prefect_server):
    from layerproof.flows.validate import validate_checkpoint

    return validate_checkpoint


def api_url(url):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    return temporary_settings({PREFECT_API_URL: url})


@pytest.mark.slow
def test_with_no_server_each_call_gets_an_embedded_one(home, tmp_path):
    """Prefect's own temporary server would be too slow to start here."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    environment |= {"PREFECT_HOME": str(tmp_path), "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "0"}

    output, errors = start([sys.executable, "-c", PROGRAM], env=environment, cwd=tmp_path).communicate()

    assert output.split() == ["pass"], errors
    assert recorded(home, "select state_name from flow_run order by created") == [("Misuse",), ("Completed",)]
    assert recorded(home, "select state_type, count(*) from task_run group by 1") == [("COMPLETED", 3)]
    until(lambda: not processes_of(home), seconds=10)


@pytest.mark.parametrize("options", [None, {"name": "renamed"}])
def test_an_embedded_server_that_is_too_slow_is_named_as_the_cause(validate_checkpoint, monkeypatch, options):
    monkeypatch.setattr("layerproof.service.server.START_SECONDS", 0.01)
    monkeypatch.setenv("no_proxy", os.environ.get("no_proxy", ""))  # so that it is restored
    flow = validate_checkpoint.with_options(**options) if options else validate_checkpoint

    with api_url(None), pytest.raises(CannotRunError, match="embedded Prefect server did not answer within"):
        flow(MODEL, SETTINGS)


def test_a_server_that_does_not_answer_is_named_as_the_cause(validate_checkpoint):
    url = f"http://127.0.0.1:{free_port()}/api"

    with api_url(url), pytest.raises(CannotRunError, match=f"No answer from the Prefect server at {url}"):
        validate_checkpoint(MODEL, SETTINGS)


def test_as_a_subflow_it_returns_a_pass_and_raises_for_anything_else(validate_checkpoint, prefect_server):
    from prefect import flow

    @flow
    def release():
        with pytest.raises(LayerproofError, match="/no/such/folder"):
            validate_checkpoint("/no/such/folder", SETTINGS)
        return validate_checkpoint(MODEL, SETTINGS)

    result = release()

    assert result.report.verdict == "pass"
    assert prefect_server.read_flow_run(result.flow_run).parent_task_run_id is not None
