"""Sharing devices: one task at a time on each, and one run at a time on each GPU of the machine."""

import atexit
import logging
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from layerproof.core import timing
from layerproof.device.inventory import Device, devices
from layerproof.device.worker import Worker

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0  # how often a GPU that another run holds is asked for again


class WorkerPool:
    """One run's worker processes, and the locks on their GPUs. Without `keep_warm`, both last for one lease."""

    def __init__(self, *, keep_warm: bool = True) -> None:
        self._keep_warm = keep_warm
        self._changed = threading.Condition()
        self._workers: dict[Device, Worker] = {}
        self._busy: set[Device] = set()
        # Held until `release`, because a warm worker keeps memory on its card. The system frees them if we die.
        self._locks: dict[Device, FileLock] = {}
        self._closed = False
        self._urgent = False

    @contextmanager
    def lease(self, choice: str, *, can_wait: bool = False) -> Iterator[Worker]:
        candidates, asked = devices(choice), time.monotonic()
        with self._changed:
            device = self._acquire(candidates, can_wait)
            if device is None and not (self._urgent or self._busy.intersection(candidates)):
                names = ", ".join(device.name for device in candidates)
                log.warning("Waiting for a GPU: another layerproof run holds %s.", names)
            while device is None:
                self._changed.wait(POLL_SECONDS)
                device = self._acquire(candidates, can_wait)
            worker = self._workers.setdefault(device, Worker(device))
        timing.add_wait(time.monotonic() - asked)
        try:
            yield worker
        finally:
            with self._changed:
                self._busy.discard(device)
                if not self._keep_warm:
                    self._release(device)
                self._changed.notify_all()

    @contextmanager
    def first_in_line(self, choice: str) -> Iterator[None]:
        self._urgent = True
        try:
            with self.lease(choice):  # so that this thread is the one that waits, and the wait is not counted as work
                pass
            yield
        finally:
            with self._changed:
                self._urgent = False
                self._changed.notify_all()

    @contextmanager
    def vacated(self, choice: str) -> Iterator[None]:
        wanted, asked, taken = devices(choice), time.monotonic(), list[Device]()
        try:
            with self._changed:
                while True:
                    taken += filter(None, (self._acquire((device,), can_wait=False) for device in wanted))
                    if len(taken) == len(wanted):
                        break
                    self._give_back(taken)  # all or none, or two runs could each wait for the other's
                    self._changed.wait(POLL_SECONDS)
                for device in self._workers.keys() & {device for device in taken if device.is_cuda}:
                    self._workers.pop(device).close()
            timing.add_wait(time.monotonic() - asked)
            yield
        finally:
            with self._changed:
                self._give_back(taken)
                self._changed.notify_all()

    def _give_back(self, taken: list[Device]) -> None:
        while taken:
            self._busy.discard(device := taken.pop())
            if device.is_cuda:
                self._release(device)

    def release(self) -> None:
        """Stops the workers, busy or not, and gives their GPUs back."""
        with self._changed:
            for device in {*self._workers, *self._locks}:
                self._release(device)

    def close(self) -> None:
        """Also refuses the threads that are waiting for a device, and any that ask later."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self.release()

    def _release(self, device: Device) -> None:
        if worker := self._workers.pop(device, None):
            worker.close()
        if lock := self._locks.pop(device, None):
            lock.release()

    def _acquire(self, candidates: tuple[Device, ...], can_wait: bool) -> Device | None:
        if self._closed:
            raise CancelledError("the run was stopped")
        if can_wait and self._urgent and len(candidates) == 1:
            return None
        for device in sorted(candidates, key=lambda device: device not in self._workers):  # warm ones first
            if device in self._busy:
                continue
            if device.is_cuda and device not in self._locks:
                lock = gpu_lock(device)
                try:
                    lock.acquire(blocking=False)
                except Timeout:
                    continue
                self._locks[device] = lock
            self._busy.add(device)
            return device
        return None


# For work outside any run's block: a Ray worker's layers, a test, a benchmark.
_process_pool = WorkerPool()
_pool: ContextVar[WorkerPool] = ContextVar("pool", default=_process_pool)


def lease(choice: str, *, can_wait: bool = False) -> AbstractContextManager[Worker]:
    """The worker of a free device among those that `choice` allows. Waits for one."""
    return _pool.get().lease(choice, can_wait=can_wait)


def first_in_line(choice: str) -> AbstractContextManager[None]:
    """Waits for a free device. If it is the only one, no lease that `can_wait` gets it until the block ends."""
    return _pool.get().first_in_line(choice)


def vacated(choice: str) -> AbstractContextManager[None]:
    """Waits for all of these devices, and keeps every run's work and memory off them, for another program's sake."""
    return _pool.get().vacated(choice)


@contextmanager
def own_workers(*, keep_warm: bool = True) -> Iterator[None]:
    """Leases within the block, and in threads that copy its context, get workers that stop when it ends."""
    pool = WorkerPool(keep_warm=keep_warm)
    token = _pool.set(pool)
    try:
        yield
    finally:
        pool.close()
        _pool.reset(token)


@atexit.register
def release_devices() -> None:
    """Stops the workers that were started outside any `own_workers` block."""
    _process_pool.release()


def gpu_lock(device: Device) -> FileLock:
    """Named by UUID and kept outside LAYERPROOF_HOME, so that every run on the machine means the same card."""
    return FileLock(Path(tempfile.gettempdir()) / f"layerproof-gpu-{device.uuid}.lock", thread_local=False, mode=0o666)
