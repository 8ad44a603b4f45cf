"""A whole installation on this machine: a server, the deployments, and a worker for each pool."""

import logging
import os
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from filelock import FileLock, Timeout

from layerproof.core.errors import CannotRunError, UsageError
from layerproof.service.definitions import LOOPBACK, PREFECT, pools
from layerproof.service.server import (
    REPORTS_PATH,
    REPORTS_URL,
    START_SECONDS,
    no_proxy,
    server_environment,
    startup_lock,
)
from layerproof.service.supervisor import Supervised
from layerproof.settings.loading import WORKER_CONFIG
from layerproof.settings.watch import WATCH_LIST_VARIABLE
from layerproof.store.home import area, home

log = logging.getLogger(__name__)

# Any other Prefect setting of the shell is about some other server.
INHERITED_SETTINGS = ("PREFECT_WORKER_", "PREFECT_LOGGING_", "PREFECT_SERVER_SERVICES_")
PATH_VARIABLES = (WORKER_CONFIG, WATCH_LIST_VARIABLE)
DEFAULTS = {
    "PREFECT_WORKER_QUERY_SECONDS": "3",  # Prefect's 10 spares a busy server; this one has two workers to answer
    # Prefect plans an hour ahead, and all those watch runs would be due at once after a night's pause.
    "PREFECT_SERVER_SERVICES_SCHEDULER_MIN_SCHEDULED_TIME": "PT5M",
    "PYTHONUNBUFFERED": "1",
}


@dataclass(frozen=True)
class Installation:
    url: str
    deployed: str  # what `layerproof deploy` said
    processes: list[Supervised]


@contextmanager
def local_installation(port: int, deploy_options: Sequence[str]) -> Iterator[Installation]:
    with ExitStack() as stack:
        stack.enter_context(_only_one_for_this_home())
        port = _free(port)
        url = f"http://{LOOPBACK}:{port}"
        environment = _environment(url)

        def start(name: str, *command: str) -> Supervised:
            return stack.enter_context(Supervised(name, list(command), environment, area("prefect")))

        with startup_lock():
            server = start("server", sys.executable, "-P", "-m", "layerproof.service.local_server", str(port))
            _wait_until_ready(server, url)
        _crash_orphaned_runs(f"{url}/api")  # of an `up` that was killed
        stack.callback(_crash_orphaned_runs, f"{url}/api")  # after the workers have ended, and before the server does
        # In a process of its own, because Prefect reads its settings once, from the environment.
        command = [sys.executable, "-P", "-m", "layerproof", "deploy", *deploy_options]
        with Supervised("deployment", command, environment, area("prefect")) as deploying:
            deployed = deploying.finish()
        workers = [
            start(f"{pool.name}-worker", *PREFECT, "worker", "start", "--pool", pool.name, "--type", "process")
            for pool in pools()
        ]
        yield Installation(url, deployed, [server, *workers])


@contextmanager
def _only_one_for_this_home() -> Iterator[None]:
    lock = FileLock(area("prefect") / "up.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UsageError(f"Another `layerproof up` uses {home()}. Stop it, or set another LAYERPROOF_HOME.") from None
    try:
        yield
    finally:
        lock.release()


def _free(port: int) -> int:
    """Asked first, because whatever holds the port might answer our health check."""
    try:
        with socket.create_server((LOOPBACK, port)) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        raise UsageError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Give another --port."
        ) from None


def _environment(url: str) -> dict[str, str]:
    environment = DEFAULTS | {REPORTS_URL: f"{url}{REPORTS_PATH}"}
    for name, value in os.environ.items():
        if name in PATH_VARIABLES and Path(value).is_file():  # runs start in another folder
            environment[name] = str(Path(value).absolute())
        elif not name.startswith("PREFECT_") or name.startswith(INHERITED_SETTINGS):
            environment[name] = value
    own = {
        "LAYERPROOF_HOME": str(home()),
        "PREFECT_API_URL": f"{url}/api",
        "no_proxy": no_proxy(),
        "PREFECT_SERVER_UI_API_URL": "/api",  # so that the UI also works through an SSH tunnel on another port
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(area("prefect") / "ui"),  # the default is inside site-packages
    }
    return environment | server_environment() | own


def _wait_until_ready(server: Supervised, url: str) -> None:
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        server.require_running()
        try:
            httpx.get(f"{url}/api/health", trust_env=False).raise_for_status()
            return
        except httpx.HTTPError:
            time.sleep(0.5)
    raise CannotRunError(f"The server did not answer within {START_SECONDS} s. See {server.log}.")


def _crash_orphaned_runs(api_url: str) -> None:
    """Prefect would leave them Running, each holding a slot. Call only while no worker runs."""
    in_progress = {
        "work_pools": {"name": {"any_": [pool.name for pool in pools()]}},
        "flow_runs": {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}},
    }
    crashed = {"type": "CRASHED", "message": "`layerproof up` stopped while it was in progress."}
    try:
        for run in _post(f"{api_url}/flow_runs/filter", in_progress):
            _post(f"{api_url}/flow_runs/{run['id']}/set_state", {"state": crashed, "force": True})
    except httpx.HTTPError as error:  # their missing heartbeats end them a few minutes later
        log.debug("Runs in progress were not marked Crashed: %s", error)


def _post(url: str, body: dict[str, Any]) -> Any:
    return httpx.post(url, json=body, timeout=30, trust_env=False).raise_for_status().json()
