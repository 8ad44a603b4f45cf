import contextlib
import time

import httpx

PATIENCE = 600  # seconds; a busy machine needs minutes for what takes a quiet one seconds


def until(probe, seconds=120):
    """What `probe` returns once that is true. It may find a server away for a while."""
    deadline, pause = time.monotonic() + seconds, 0.1
    while True:
        with contextlib.suppress(httpx.TransportError):
            if found := probe():
                return found
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(pause)
        pause = min(1.0, pause * 1.2)


def patiently_until(probe):
    """For what a whole installation does, with its server, workers and runs."""
    return until(probe, PATIENCE)
