"""Sharing devices: one task at a time on each, and one run at a time on each GPU of the machine."""

import atexit
import logging
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from layerproof.device import waiting
from layerproof.device.inventory import Device, devices
from layerproof.device.worker import Worker

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0  # how often a GPU that another run holds is asked for again

_changed = threading.Condition()
_workers: dict[Device, Worker] = {}
_busy: set[Device] = set()
# Held until `release_devices`, because a warm worker keeps memory on its card. The system frees them if we die.
_locks: dict[Device, FileLock] = {}


@contextmanager
def lease(choice: str) -> Iterator[Worker]:
    """The worker of a free device among those that `choice` allows. Waits for one."""
    candidates = devices(choice)
    asked = time.monotonic()
    with _changed:
        device = _claim(candidates)
        if device is None and not _busy.intersection(candidates):
            log.warning("Waiting for a GPU: another layerproof run holds %s.", ", ".join(d.name for d in candidates))
        while device is None:
            _changed.wait(POLL_SECONDS)
            device = _claim(candidates)
        worker = _workers.setdefault(device, Worker(device))
    waiting.add(time.monotonic() - asked)
    try:
        yield worker
    finally:
        with _changed:
            _busy.discard(device)
            _changed.notify_all()


@atexit.register
def release_devices() -> None:
    """Stop this process's workers, busy or not, and give their GPUs back."""
    with _changed:
        while _workers:
            _workers.popitem()[1].stop()
        while _locks:
            _locks.popitem()[1].release()


def gpu_lock(device: Device) -> FileLock:
    """Named by UUID and kept outside LAYERPROOF_HOME, so that every run on the machine means the same card."""
    return FileLock(Path(tempfile.gettempdir()) / f"layerproof-gpu-{device.uuid}.lock", thread_local=False, mode=0o666)


def _claim(candidates: tuple[Device, ...]) -> Device | None:
    for device in sorted(candidates, key=lambda device: device not in _workers):  # warm ones first
        if device in _busy:
            continue
        if device.is_cuda and device not in _locks:
            lock = gpu_lock(device)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                continue
            _locks[device] = lock
        _busy.add(device)
        return device
    return None
