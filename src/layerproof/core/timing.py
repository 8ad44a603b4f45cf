"""A stage's time is its own work, without queueing for a device. A run's time is all that the user waited."""

from contextvars import ContextVar

command_started: ContextVar[float | None] = ContextVar("command_started", default=None)  # by time.monotonic
_waited: ContextVar[float] = ContextVar("seconds_waited", default=0.0)


def add_wait(seconds: float) -> None:
    _waited.set(_waited.get() + seconds)


def seconds_waited() -> float:
    return _waited.get()
