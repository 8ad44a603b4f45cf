"""What a run leaves on the server and tells the world."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from layerproof.core import progress
from layerproof.report.headline import headline
from layerproof.report.markdown import pages
from layerproof.report.record import Outcome
from layerproof.stages.kernels.case import KERNEL_MISMATCH
from tests.support.checkpoints import CHECKPOINTS
from tests.support.waiting import until

MODEL = CHECKPOINTS / "llama-ct"


def plant_error(monkeypatch):
    faulty = Outcome(findings=[KERNEL_MISMATCH.at("planted")])
    monkeypatch.setattr("layerproof.stages.structure.check_structure", lambda *_: faulty)


@pytest.fixture
def inbox(prefect_server):
    """What the block custom-webhook/inbox has been sent."""
    from prefect.blocks.notifications import CustomWebhookNotificationBlock

    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if len(received) == 1 else 500)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        block = CustomWebhookNotificationBlock(name="inbox", url=url, json_data={"text": "{{body}}"})
        block.save("inbox", overwrite=True)
        yield received
        server.shutdown()


def test_a_run_is_named_after_its_model_and_states_its_verdict(validate, prefect_server):
    run = validate(MODEL, stages="structure")

    recorded = prefect_server.read_flow_run(run.id)
    assert recorded.name == "checkpoints/llama-ct"
    assert (recorded.state_name, recorded.state.message) == ("Completed", headline(run.report))


def test_artifacts_keep_their_keys_from_run_to_run(validate, monkeypatch):
    passing = validate(MODEL, stages="structure")
    plant_error(monkeypatch)
    failing = validate(MODEL, stages="structure")

    summary = pages(passing.report)[0].key
    for run in passing, failing:
        published = {artifact.key: artifact.data for artifact in run.artifacts() if artifact.type == "markdown"}
        assert "report.html" in published.pop(summary.replace("-summary", "-files"))
        assert published == {page.key: page.markdown for page in pages(run.report)}
        assert summary in published


def test_a_refused_artifact_does_not_cost_the_verdict(validate, monkeypatch):
    monkeypatch.setattr("layerproof.tasks.verdict.create_markdown_artifact", lambda *_, **__: 1 / 0)
    plant_error(monkeypatch)

    assert validate(MODEL, stages="structure").state.name == "Failed"


def test_progress_shows_while_the_run_is_going(validate, prefect_server, monkeypatch):
    from prefect.client.schemas.filters import ArtifactFilter
    from prefect.runtime import flow_run

    def halfway():
        own = prefect_server.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [flow_run.id]}))
        return [artifact.data for artifact in own if artifact.description == "counting: 1 of 4"]

    def slow(*_):
        with progress.track("counting", 4) as advance:
            advance(1)
            assert until(halfway, seconds=30) == [25]
        return Outcome()

    monkeypatch.setattr("layerproof.tasks.progress.REFRESH_SECONDS", 0.05)
    monkeypatch.setattr("layerproof.stages.structure.check_structure", slow)
    run = validate(MODEL, stages="structure")

    assert run.state.is_completed()
    assert [artifact.data for artifact in run.artifacts() if artifact.type == "progress"] == [100]


def test_the_verdict_is_an_event(validate, prefect_server, monkeypatch):
    plant_error(monkeypatch)
    run = validate(MODEL, stages="structure")

    wanted = {"event": {"prefix": ["layerproof."]}, "related": {"id": [f"prefect.flow-run.{run.id}"]}}
    (event,) = until(lambda: prefect_server.request("POST", "/events/filter", json={"filter": wanted}).json()["events"])
    assert event["event"] == "layerproof.checkpoint.fail"
    assert event["resource"]["prefect.resource.name"] == event["payload"]["model"] == str(MODEL)
    assert event["payload"]["errors"] == [KERNEL_MISMATCH.name]
    assert event["payload"]["stages"]["projections"] == "skipped"


def test_only_a_run_that_is_no_pass_notifies(validate, inbox, monkeypatch):
    settings = {"stages": "structure", "flow": {"notify": "custom-webhook/inbox"}}
    assert validate(MODEL, **settings).state.is_completed()
    assert inbox == []

    plant_error(monkeypatch)
    run = validate(MODEL, **settings)
    assert [message["text"].splitlines()[0] for message in inbox] == [headline(run.report)]

    assert validate(MODEL, **settings).state.name == "Failed"  # though the inbox now answers 500
    assert len(inbox) == 2


def test_a_block_that_does_not_exist_is_refused_before_the_work(validate):
    state = validate(MODEL, flow={"notify": "slack-webhook/nobody"}).state

    assert state.name == "Misuse"
    assert "slack-webhook/nobody" in state.message
