"""Starts the server with `serving.command`, and stops it."""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from layerproof.core import progress
from layerproof.core.errors import CannotRunError
from layerproof.device.lease import vacated
from layerproof.settings.sections import ServingSettings
from layerproof.stages.serving.connection import quoted

GUARD = Path(__file__).with_name("guard.py")
LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.5
HEALTH_SECONDS = 10.0  # SGLang generates a token before it answers
LOG_CHARACTERS = 1500


@contextmanager
def started_server(folder: Path, settings: ServingSettings) -> Iterator[str]:
    """Yields the server's URL. It has the GPUs to itself, and has ended before any of our work gets them back."""
    with vacated("auto"), tempfile.TemporaryDirectory(prefix="layerproof-server-") as scratch:
        port, log = _free_port(), Path(scratch, "log")
        model = _safe_in_a_shell(folder, Path(scratch, "model"))
        command = [word.replace("{port}", str(port)).replace("{model}", str(model)) for word in settings.command or ()]
        with log.open("wb") as output:
            guard = subprocess.Popen(
                [sys.executable, "-P", GUARD, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,  # a signal to our group must leave it to tidy up
            )
        with guard:  # on leaving, this closes its input and waits for it
            try:
                yield _once_ready(guard, f"http://{LOOPBACK}:{port}", settings.start_seconds)
            except CannotRunError as error:  # and no longer transient: another try would only start it again
                raise CannotRunError(f"{error}. The server's output ends: {_end_of(log)}") from None


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


def _safe_in_a_shell(folder: Path, link: Path) -> Path:
    """An event may have named the folder, and the command may hand its name to a shell."""
    if shlex.quote(str(folder)) == str(folder):
        return folder
    link.symlink_to(folder)
    return link


def _once_ready(guard: subprocess.Popen[bytes], url: str, seconds: float) -> str:
    deadline = time.monotonic() + seconds
    with progress.track("serving: starting the server", 1) as advance:
        while guard.poll() is None:
            with suppress(httpx.HTTPError):
                if not httpx.get(f"{url}/health", timeout=HEALTH_SECONDS, trust_env=False).is_server_error:
                    advance(1)
                    return url
            if time.monotonic() > deadline:
                raise CannotRunError(
                    f"serving.command's server was not ready in {seconds:g} s; raise serving.start_seconds"
                )
            time.sleep(POLL_SECONDS)
            advance(0)  # raises once the run is cancelled
    raise CannotRunError(f"serving.command ended (exit code {guard.returncode}) before its server answered")


def _end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 2**16))
        return quoted(file.read().decode(errors="replace"), 2**16)[-LOG_CHARACTERS:] or "(nothing)"
