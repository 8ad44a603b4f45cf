"""A script: runs the command in its arguments until standard input ends, and then ends all that the command started.

The run holds the other end of that pipe, which the system closes however the run ends, `kill -9` included.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

POLL_SECONDS = 0.2
GRACE_SECONDS = 20.0  # between asking the server to end and killing it


def guard(command: list[str]) -> int:
    try:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}")
        return 127
    started = {psutil.Process(server.pid)}
    try:
        while server.poll() is None:
            input_ended = select.select([sys.stdin], [], [], POLL_SECONDS)[0]
            with suppress(psutil.Error):  # noted as they appear, since some leave the group and outlive their parent
                started.update(psutil.Process(server.pid).children(recursive=True))
            if input_ended:
                break
    finally:
        _signal_group(server.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            server.wait(GRACE_SECONDS)
        _signal_group(server.pid, signal.SIGKILL)
        for process in started:
            with suppress(psutil.Error):
                process.kill()
        code = server.wait()
        psutil.wait_procs(started, GRACE_SECONDS)  # only then is the GPU's memory free
    return code if code >= 0 else 128 - code


def _signal_group(group: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: os.dup2(os.open(os.devnull, os.O_RDONLY), 0))  # as if its input ended
    sys.exit(guard(sys.argv[1:]))
