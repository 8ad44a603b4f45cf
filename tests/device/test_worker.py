import multiprocessing
import queue
import sys

import psutil
import pytest

from layerproof.core import progress
from layerproof.device.inventory import devices
from layerproof.device.lease import lease
from layerproof.device.worker import Worker, WorkerCrashedError, WorkerRaisedError, WorkerTimeoutError, spare_worker
from tests.support import worker_calls as calls
from tests.support.waiting import PATIENCE


def test_an_exception_comes_back_and_the_worker_stays_warm():
    with lease("cpu") as worker:
        before = worker.call(calls.pid)
        with pytest.raises(WorkerRaisedError, match="ZeroDivisionError"):
            worker.call(calls.divide_by_zero)
        assert worker.call(calls.pid) == before


@pytest.mark.parametrize(
    ("call", "timeout", "error", "words"),
    [(calls.segfault, PATIENCE, WorkerCrashedError, "SIGSEGV"), (calls.hang_in_c, 3, WorkerTimeoutError, "within 3 s")],
)
def test_a_crash_or_a_hang_costs_only_the_process(call, timeout, error, words):
    with lease("cpu") as worker:
        before = worker.call(calls.pid)
        with pytest.raises(error, match=words):
            worker.call(call, timeout=timeout)
        assert not psutil.pid_exists(before)
        assert worker.call(calls.pid) != before


def test_progress_reaches_the_caller():
    updates = queue.Queue()
    with lease("cpu") as worker, progress.listening(updates.put):
        worker.call(calls.report_progress)
        assert [updates.get(timeout=60).done for _ in range(3)] == [0, 2, 2]


@pytest.mark.gpu
def test_a_corrupt_cuda_context_is_replaced():
    with lease("cuda") as worker:
        with pytest.raises(WorkerCrashedError, match="corrupt"):
            worker.call(calls.index_out_of_bounds)
        assert worker.call(calls.fits, 0.1, None)


@pytest.mark.gpu
def test_the_vram_cap_binds_only_its_block():
    with lease("cuda") as worker:
        assert worker.call(calls.fits, 2, None)
        assert not worker.call(calls.fits, 2, 1)
        assert worker.call(calls.fits, 2, None)


def imported(device, module):
    return module in sys.modules


@pytest.mark.slow
def test_the_first_worker_takes_the_spare_process_with_its_imports_done():
    first, second = Worker(devices("cpu")[0]), Worker(devices("cpu")[0])
    try:
        with spare_worker(["this", "no_such_module"]):
            assert first.call(imported, "this")
        assert first.call(imported, "this")
        assert not second.call(imported, "this")
    finally:
        first.close()
        second.close()


def test_a_spare_process_that_nobody_took_is_stopped():
    before = set(multiprocessing.active_children())
    with spare_worker([]):
        [spare] = set(multiprocessing.active_children()) - before

    assert not spare.is_alive()
