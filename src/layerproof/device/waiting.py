"""How long this thread has queued for devices, so that a stage's time is its own work."""

from contextvars import ContextVar

_seconds: ContextVar[float] = ContextVar("seconds_waited", default=0.0)


def add(seconds: float) -> None:
    _seconds.set(_seconds.get() + seconds)


def so_far() -> float:
    return _seconds.get()
