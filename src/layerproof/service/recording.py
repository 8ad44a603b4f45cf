"""Seeing a run into the database of an embedded server before that server is stopped."""

import logging
import time
from uuid import UUID

log = logging.getLogger(__name__)

RECORDING_SECONDS = 60  # task runs are recorded about a second after they end; this is for a database that is busy


def await_task_runs(flow_run: UUID, last: str) -> None:
    """Task runs reach the database in order and after the fact, so once the `last` is there, all are."""
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter

    send_what_is_queued()
    of_this_run = FlowRunFilter.model_validate({"id": {"any_": [flow_run]}})
    named = TaskRunFilter.model_validate({"name": {"any_": [last]}})
    deadline = time.monotonic() + RECORDING_SECONDS
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            runs = client.read_task_runs(flow_run_filter=of_this_run, task_run_filter=named)
            if any(run.state and run.state.is_final() for run in runs):
                return
            time.sleep(0.1)
    log.warning("Prefect has not recorded every task of this run. The report is whole all the same.")


def send_what_is_queued() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=RECORDING_SECONDS)
    APILogWorker.drain_all(timeout=RECORDING_SECONDS)
