"""Passes the GIL on quickly where a device would otherwise wait for a thread."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

SWITCH_SECONDS = 1e-4  # how long a thread waits for the GIL before it asks; Python's own figure is 5 ms


@contextmanager
def switching_threads_often() -> Iterator[None]:
    """A layer passes through four threads on its way to a worker, and there the reader has a dozen more."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
