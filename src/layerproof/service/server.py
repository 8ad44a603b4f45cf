"""The settings of every Prefect server that layerproof starts, and the embedded one. Nothing here imports Prefect."""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO
from urllib.request import getproxies

import httpx
from filelock import FileLock

from layerproof.core.errors import CannotRunError
from layerproof.service.definitions import LOOPBACK
from layerproof.store.home import area

REPORTS_PATH = "/reports"  # where `layerproof up` serves LAYERPROOF_HOME/reports
REPORTS_URL = "LAYERPROOF_REPORTS_URL"  # tells a worker where a browser finds that folder
START_SECONDS = 600  # a first start migrates the database, on a machine that may be busy
STOP_SECONDS = 30

# An embedded server only records. Schedules and automations in the same database belong to `layerproof up`.
RECORD_ONLY = {
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
}


def server_environment() -> dict[str, str]:
    """One database under LAYERPROOF_HOME, so that `layerproof up` shows the runs of embedded servers too."""
    folder = area("prefect")
    return {
        "PREFECT_HOME": str(folder),
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{folder / 'prefect.db'}",
        "PREFECT_SERVER_API_HOST": LOOPBACK,
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "DO_NOT_TRACK": "1",
        # By default task runs are recorded one at a time, and show minutes late.
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_READ_BATCH_SIZE": "200",
        # Prefect rounds this down to whole seconds, and at 0 an idle server spins on a core.
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
        # Kept in memory, leases are forgotten at a restart and their slots are never freed.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
    }


def no_proxy() -> str:
    """The user's own list, with our servers added."""
    return ",".join(dict.fromkeys([LOOPBACK, *filter(None, getproxies().get("no", "").split(","))]))


def startup_lock() -> FileLock:
    """Held while a server starts, because two that migrate one database at once would break it."""
    return FileLock(area("prefect") / "startup.lock")


@dataclass(frozen=True)
class EmbeddedServer:
    api_url: str
    output: IO[str]

    def wait_until_ready(self) -> None:
        """The socket is already listening, so one request waits for exactly as long as the start takes."""
        try:
            httpx.get(f"{self.api_url}/health", timeout=START_SECONDS, trust_env=False).raise_for_status()
        except httpx.TimeoutException as error:
            raise CannotRunError(
                f"The embedded Prefect server did not answer within {START_SECONDS:g} s. "
                "Try again when the machine is less busy, or set PREFECT_API_URL."
            ) from error
        except httpx.HTTPError as error:
            self.output.seek(0)
            causes = [line.strip() for line in self.output if "Error" in line] or [str(error)]
            raise CannotRunError(
                f"The embedded Prefect server did not start ({causes[-1]}). "
                f"Its database is in {area('prefect')}: move that folder away, or set PREFECT_API_URL."
            ) from error


@contextmanager
def embedded_server() -> Iterator[EmbeddedServer]:
    """Yields while it is still booting. Each run has its own server, so that none can stop another's."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        with socket.create_server((LOOPBACK, 0)) as listener:
            api_url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/api"
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "layerproof.service.embedded_server", str(listener.fileno())],
                env=inherited | server_environment() | RECORD_ONLY,
                cwd=area("prefect"),  # Prefect reads settings from files in its working folder
                pass_fds=[listener.fileno()],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,  # it must outlive a Ctrl-C, to record how the run ended
            )
        try:
            yield EmbeddedServer(api_url, output)
        finally:
            with process:
                process.terminate()  # it first stores what it has been sent, or finishes a migration
                try:
                    process.wait(STOP_SECONDS)
                except subprocess.TimeoutExpired:
                    process.kill()
