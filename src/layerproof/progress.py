"""Progress of long work. Checks announce it; the terminal and the Prefect UI listen."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

Unit = Literal["bytes", "steps"]


@dataclass(frozen=True)
class Update:
    label: str
    done: int
    total: int
    unit: Unit
    finished: bool = False


Listener = Callable[[Update], None]
_listeners: list[Listener] = []


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send every update to `listener`, which may be called from any thread and should return at once."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def announce(update: Update) -> None:
    for listener in tuple(_listeners):
        listener(update)


@contextmanager
def track(label: str, total: int, unit: Unit = "steps") -> Iterator[Callable[[int], None]]:
    """Yields a function that any thread may call with the amount it has just done."""
    done = 0
    lock = threading.Lock()

    def advance(amount: int) -> None:
        nonlocal done
        with lock:
            done += amount
            announce(Update(label, done, total, unit))

    advance(0)
    try:
        yield advance
    finally:
        announce(Update(label, done, total, unit, finished=True))
