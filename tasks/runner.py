"""A Prefect task runner that a stopped run does not have to wait for.

Prefect's own joins its threads, and Python joins them again at exit. So Ctrl-C would have no effect while a task sleeps
before a retry, or waits for another run's lock. Most work stops by itself at its next step: see `run_scope`.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

from prefect.task_runners import ThreadPoolTaskRunner


class DaemonTaskRunner(ThreadPoolTaskRunner[Any]):
    grace_seconds = 3.0  # for tasks to notice that the run has stopped, and to record their states

    def __enter__(self) -> Self:
        super().__enter__()
        self._executor = _DaemonExecutor(self._max_workers, self.grace_seconds)  # type: ignore[assignment]
        return self


class NestedTaskRunner(DaemonTaskRunner):
    """For the tasks that a task submits. It gives up on them early enough for that task to record its own state."""

    grace_seconds = 1.0


class _DaemonExecutor(Executor):
    def __init__(self, max_threads: int, grace_seconds: float) -> None:
        self._max_threads, self._grace_seconds = max_threads, grace_seconds
        self._futures: list[Future[Any]] = []
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._futures.append(future)
        self._queue.put((future, partial(function, *args, **kwargs)))
        if len(self._futures) <= self._max_threads:
            threading.Thread(target=self._work, daemon=True).start()
        return future

    def shutdown(self, *_: object, **__: object) -> None:
        """Drops the calls that have not started, and abandons those that outlast the grace period."""
        started = [future for future in self._futures if not future.cancel()]
        for _thread in self._futures[: self._max_threads]:
            self._queue.put(None)
        wait(started, self._grace_seconds)

    def _work(self) -> None:
        for future, call in iter(self._queue.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
