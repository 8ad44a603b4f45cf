"""The watcher and `trigger` on a real server with no workers: the tests themselves say how each run ends."""

import pytest
import yaml
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter
from prefect.client.schemas.objects import State

from layerproof.service.definitions import VALIDATE
from layerproof.service.series import publish_series
from layerproof.settings.watch import load_watch_list

ENDINGS = {
    "pass": ("COMPLETED", "Completed", "PASS  m"),
    "fail": ("FAILED", "Failed", "FAIL  m"),
    "incomplete": ("FAILED", "Incomplete", "INCOMPLETE  m"),
    "misuse": ("FAILED", "Misuse", "It is gated."),
    "running": ("RUNNING", "Running", None),
    "crashed": ("CRASHED", "Crashed", None),
    "cancelling": ("CANCELLING", "Cancelling", None),
    "cancelled": ("CANCELLED", "Cancelled", None),
}


class Watching:
    def __init__(self, client, folder):
        self.client, self.file, self.drop = client, folder / "watch.yaml", folder / "drop"
        self.deployment = client.create_deployment(client.create_flow_from_name(VALIDATE), name=VALIDATE)
        self.drop.mkdir()
        self.watch(folders=[{"folder": "drop"}])

    def watch(self, **watch_list):
        self.file.write_text(yaml.safe_dump({"settle_seconds": 0} | watch_list))

    def poll(self):
        """What a watch run does, without the cost of a flow run. Returns the runs so far."""
        from layerproof.tasks import watch

        watch_list = load_watch_list(self.file)
        for entry in watch_list.watched:
            results = watch._start(entry, watch._poll_once(entry, watch_list, None))
            assert [result for result in results if result.status == "failed"] == []
        return self.runs()

    def runs(self):
        """In the order in which workers take them."""
        own = FlowRunFilter(deployment_id={"any_": [self.deployment]})
        return sorted(self.client.read_flow_runs(flow_run_filter=own), key=lambda run: run.expected_start_time)

    def end(self, run, *endings):
        for kind, name, message in map(ENDINGS.get, endings):
            self.client.set_flow_run_state(run.id, State(type=kind, name=name, message=message), force=True)

    def published(self, key):
        publish_series(self.client, load_watch_list(self.file))
        [artifact] = self.client.read_artifacts(artifact_filter=ArtifactFilter(key={"any_": [key]}))
        return artifact.data


@pytest.fixture
def watching(prefect_server, tmp_path):
    watching = Watching(prefect_server, tmp_path)
    yield watching
    prefect_server.delete_deployment(watching.deployment)
