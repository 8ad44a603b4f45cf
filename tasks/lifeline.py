"""Ending a run when its worker dies. Prefect leaves it going, on its GPU, with nothing left that could cancel it."""

import os
import threading
import time
from uuid import UUID

from prefect import get_client
from prefect.states import Crashed

POLL_SECONDS = 1.0
REPORT_SECONDS = 20.0  # how long the server is given to hear of it; after that the lost heartbeats tell it

_parent = os.getppid()  # noted as early as can be: an orphan is given another parent


def end_with_worker() -> None:
    """Call at the start of a flow. Does nothing in a run that no worker started."""
    worker, run = os.environ.get("PREFECT__WORKER_NAME"), os.environ.get("PREFECT__FLOW_RUN_ID")
    if worker and run:
        threading.Thread(target=_outlast, args=[worker, UUID(run)], daemon=True).start()


def _outlast(worker: str, run: UUID) -> None:
    while os.getppid() == _parent:
        time.sleep(POLL_SECONDS)
    report = threading.Thread(target=_report, args=[worker, run], daemon=True)
    report.start()
    report.join(REPORT_SECONDS)
    os._exit(1)  # device processes end with this one, and the system frees its GPU locks


def _report(worker: str, run: UUID) -> None:
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(run, Crashed(message=f"Its worker, {worker}, has died."))
