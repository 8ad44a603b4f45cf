"""A stage's time is its own work, without queueing for a device. A run's time is all that the user waited."""

from contextvars import ContextVar

command_started: ContextVar[float | None] = ContextVar("command_started", default=None)  # by time.monotonic
_seconds: ContextVar[float] = ContextVar("seconds_waited", default=0.0)


def add(seconds: float) -> None:
    _seconds.set(_seconds.get() + seconds)


def so_far() -> float:
    return _seconds.get()
