"""The Prefect server that a flow runs on: the user's own, or else an embedded one."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from uuid import UUID

from layerproof.core import progress
from layerproof.core.errors import TransientError
from layerproof.core.paths import expanded
from layerproof.service.server import embedded_server, no_proxy, server_environment

log = logging.getLogger(__name__)

RECORDING_SECONDS = 60  # task runs are recorded about a second after they end; this is for a database that is busy
# The files in the working folder that Prefect takes settings from, each with text that may name a server.
PROJECT_FILES = {".env": b"PREFECT_API_URL", "prefect.toml": b"url", "pyproject.toml": b"tool.prefect"}


@contextmanager
def server_for_command(preload: str) -> Iterator[bool]:
    """Yields whether the server is embedded. The module named by `preload` is imported while it boots."""

    def load() -> None:
        import_module(preload)
        _quieten_prefect()

    os.environ.setdefault("DO_NOT_TRACK", "1")
    if _has_own_server():
        _require_answer()
        load()
        yield False
    else:
        os.environ.setdefault("PREFECT_HOME", server_environment()["PREFECT_HOME"])  # or importing it makes ~/.prefect
        with _on_embedded_server(while_booting=load):
            yield True


@contextmanager
def server_for_caller() -> Iterator[bool]:
    """The same for a Python program, which has imported Prefect already and keeps its own logging."""
    from prefect.settings import get_current_settings

    if get_current_settings().api.url:
        _require_answer()
        yield False
    else:
        with _on_embedded_server():
            yield True


@contextmanager
def _on_embedded_server(while_booting: Callable[[], None] = lambda: None) -> Iterator[None]:
    os.environ["no_proxy"] = no_proxy()
    with embedded_server() as server:
        with progress.track("starting Prefect", 1) as advance:
            while_booting()
            server.wait_until_ready()
            advance(1)
        from prefect.settings import PREFECT_API_URL, temporary_settings

        with temporary_settings({PREFECT_API_URL: server.api_url}):
            try:
                yield
            finally:
                flush_events_and_logs()


def _has_own_server() -> bool:
    """Importing Prefect would hold an embedded server back for seconds, so it is asked only if it has settings."""
    if os.environ.get("PREFECT_API_URL"):
        return True
    home = Path(os.environ.get("PREFECT_HOME", "~/.prefect"))
    profiles = expanded(os.environ.get("PREFECT_PROFILES_PATH", home / "profiles.toml"))
    if not profiles.is_file() and not any(_contains(Path(name), text) for name, text in PROJECT_FILES.items()):
        return False
    from prefect.settings import get_current_settings

    return bool(get_current_settings().api.url)


def _contains(file: Path, text: bytes) -> bool:
    try:
        return file.is_file() and text in file.read_bytes()
    except OSError:
        return False


def _require_answer() -> None:
    from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

    from layerproof.service.client import connect

    try:
        with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}), connect() as client:
            client.read_flows(limit=1)  # unlike the health check, this needs the credentials to be right
    except TransientError as error:
        raise TransientError(f"{error}. Start it, or unset PREFECT_API_URL to use an embedded one.") from error


def _quieten_prefect() -> None:
    """Its log goes to the server and stays off the terminal."""
    if os.environ.get("LAYERPROOF_DEBUG"):
        return
    for name in ("prefect", "EventsWorker", "APILogWorker"):  # the workers warn when a busy server is slow to drain
        logger = logging.getLogger(name)
        logger.propagate = False
        logger.addHandler(logging.NullHandler())


def await_task_runs(flow_run: UUID, last: str) -> None:
    """Task runs reach the database in order and after the fact, so once the `last` is there, all are."""
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter

    flush_events_and_logs()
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


def flush_events_and_logs() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=RECORDING_SECONDS)
    APILogWorker.drain_all(timeout=RECORDING_SECONDS)
