"""Our own servers while something else is writing to their database. Each request is made once, as the UI does."""

import sqlite3
import threading
import uuid
from contextlib import closing

import httpx
import pytest

# Each of these reads and then writes.
WRITES = {
    "a run": ("POST", "deployments/{deployment}/create_flow_run", {}, 201),
    "a redeployment": ("PATCH", "deployments/{deployment}", {"description": "changed"}, 204),
    "a schedule": ("POST", "deployments/{deployment}/schedules", [{"schedule": {"cron": "0 0 29 2 *"}}], 201),
    "a worker's labels": ("PATCH", "flow_runs/{run}/labels", {"prefect.worker.name": "gpu"}, 204),
    "a deleted run": ("DELETE", "flow_runs/{run}", None, 204),
}


@pytest.fixture
def ask(prefect_server, prefect_api_url):
    name = str(uuid.uuid4())
    flow = prefect_server.create_flow_from_name(name)
    deployment = prefect_server.create_deployment(flow, name=name)
    run = prefect_server.create_flow_run_from_deployment(deployment).id
    with httpx.Client(base_url=prefect_api_url, timeout=120, trust_env=False) as api:
        yield lambda method, path, body: api.request(method, path.format(deployment=deployment, run=run), json=body)
        api.delete(f"flows/{flow}").raise_for_status()


@pytest.fixture
def writer(ask, prefect_server_home):
    """Holds the write lock."""
    with closing(sqlite3.connect(prefect_server_home / "prefect/prefect.db", 60, check_same_thread=False)) as database:
        database.execute("begin immediate")
        yield database


@pytest.mark.parametrize("write", WRITES)
def test_a_write_waits_for_its_turn(ask, writer, write):
    *request, status = WRITES[write]
    release = threading.Timer(0.5, writer.rollback)
    release.start()
    response = ask(*request)
    release.join()
    assert response.status_code == status, response.text


def test_a_read_does_not_wait(ask, writer):
    assert ask("GET", "flow_runs/{run}", None).json()["state_type"] == "SCHEDULED"
