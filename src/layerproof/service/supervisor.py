"""Keeps a few long-lived processes running, and leaves none behind."""

import contextlib
import ctypes
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from layerproof.core.errors import CannotRunError

GRACE_SECONDS = 20.0  # between asking a process to end and killing it
KILLED_SECONDS = 5.0  # for a killed process to give back its ports and its GPU memory
# A process that dies this often within this time has a fault that another start will not mend.
MAX_DEATHS, DEATHS_WITHIN_SECONDS = 4, 120.0
TAIL_BYTES = 4000
PR_SET_PDEATHSIG = 1


class Supervised:
    """Runs from entering the `with` block to leaving it. It works in `folder`, and appends to a log there."""

    def __init__(self, name: str, command: Sequence[str], environment: Mapping[str, str], folder: Path) -> None:
        self.name, self.log = name, folder / f"{name}.log"
        self._command, self._environment = command, environment
        self._deaths: list[float] = []
        # Remembered as they appear, because the children of a dead process can no longer be found through it.
        self._descendants: set[psutil.Process] = set()

    def __enter__(self) -> "Supervised":
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._note_descendants()
        try:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE_SECONDS)
        finally:  # a second Ctrl-C only cuts the waiting short
            self._note_descendants()
            self._process.kill()
            self._process.wait()
            for process in self._descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(self._descendants, KILLED_SECONDS)

    def require_running(self) -> None:
        if self._process.poll() is not None:
            raise self._failure("stopped")

    def finish(self) -> str:
        """Wait for one that is meant to end, and return its output."""
        while self._process.poll() is None:
            self._note_descendants()
            time.sleep(0.2)
        if self._process.returncode:
            raise self._failure("failed")
        return self._output()

    def revive(self) -> bool:
        """Start it again if it has died, and say whether it had."""
        self._note_descendants()
        if self._process.poll() is None:
            return False
        now = time.monotonic()
        self._deaths = [*(death for death in self._deaths if now - death < DEATHS_WITHIN_SECONDS), now]
        if len(self._deaths) >= MAX_DEATHS:
            raise self._failure("keeps stopping")
        self._start()
        return True

    def _start(self) -> None:
        with self.log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                self._command,
                env=self._environment,
                cwd=self.log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C reaches only us, so workers can end before their server does
                preexec_fn=_end_with_parent if sys.platform == "linux" else None,
            )

    def _note_descendants(self) -> None:
        self._descendants = {process for process in self._descendants if process.is_running()}
        if self._process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._descendants.update(psutil.Process(self._process.pid).children(recursive=True))

    def _output(self) -> str:
        """The end of what it has written since it was last started."""
        with self.log.open("rb") as output:
            output.seek(max(self._log_start, self.log.stat().st_size - TAIL_BYTES))
            return output.read().decode(errors="replace").strip()

    def _failure(self, what: str) -> CannotRunError:
        code = self._process.returncode
        return CannotRunError(f"The {self.name} {what} (exit code {code}). {self.log} ends:\n{self._output()}")


def _end_with_parent() -> None:
    """Covers `kill -9` of the supervisor, which gives it no chance to tidy up."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
