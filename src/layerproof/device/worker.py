"""A spawned process that does one device's work, so that a crash or a hang there ends nothing here."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from pebble import ProcessExpired, ProcessPool
from tqdm import tqdm

from layerproof.core import progress
from layerproof.core.errors import CannotRunError, LayerproofError
from layerproof.core.gc_pause import gc_paused, infrequent_gc
from layerproof.core.gil import switching_threads_often

if TYPE_CHECKING:  # so that a worker can be started before this process has imported torch
    from layerproof.device.inventory import Device

Result = TypeVar("Result")

SPAWN = multiprocessing.get_context("spawn")  # CUDA does not survive a fork


class WorkerCrashedError(CannotRunError):
    """The process died, or its CUDA context is beyond use."""


class WorkerTimeoutError(CannotRunError):
    """The call outlasted its time and the process was killed."""


class WorkerRaisedError(CannotRunError):
    """The call raised something unforeseen. The traceback is in the exception's notes."""


class Worker:
    """Starts at the first call and stays warm; after a crash or a timeout the next call gets a new process."""

    def __init__(self, device: "Device") -> None:
        self.device = device
        self._process: _Process | None = None
        self._closed = False
        self._lock = threading.Lock()

    def call(
        self, function: Callable[..., Result], *args: Any, timeout: float | None = None, progress_resets: bool = False
    ) -> Result:
        """Run `function(torch.device, *args)` in the worker. The function, arguments and result are pickled.

        With `progress_resets`, the timeout starts again at each progress update that the function sends.
        """
        with self._lock:
            if self._closed:
                raise CancelledError("the run was stopped")
            process = self._process = self._process or _take_spare() or _Process()
        try:
            return cast(Result, process.call(self.device.name, function, args, timeout, progress_resets))
        except BaseException as error:
            if isinstance(error, WorkerCrashedError | WorkerTimeoutError) or not isinstance(error, Exception):
                self.stop()
            raise

    def close(self) -> None:
        """Stops it for good. Any thread may call this, and a call that is under way raises CancelledError."""
        self._closed = True
        self.stop()

    def stop(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process is not None:
            process.kill()


_spares: list["_Process"] = []


@contextlib.contextmanager
def spare_worker(modules: Sequence[str]) -> Iterator[None]:
    """Starts a process that imports `modules` beside the caller's work. The first Worker to need one takes it."""
    if _spares:
        yield
        return
    spare = _Process(modules)
    _spares.append(spare)
    try:
        yield
    finally:
        if unused := _take_spare():
            unused.kill()


def _take_spare() -> "_Process | None":
    with contextlib.suppress(IndexError):
        return _spares.pop()
    return None


class _Process:
    def __init__(self, modules: Sequence[str] = ()) -> None:
        # Read as torch loads. Its threads would spin between calls, which on a shared CPU took eight times as long.
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
        # Libraries print freely. Their output goes to a file, which is read only to explain a crash.
        self._output = tempfile.NamedTemporaryFile(prefix="layerproof-worker-", suffix=".log")  # noqa: SIM115
        updates, self._sender = SPAWN.Pipe(duplex=False)
        self._pool = ProcessPool(
            1, initializer=_start, initargs=[self._output.name, self._sender, modules], context=SPAWN
        )
        self._pid: int | None = None
        self._awaited: Future[Any] = Future()
        self._killed = False
        self._lock = threading.Lock()
        self._last_progress = 0.0
        self._ready = self._schedule(os.getpid)
        threading.Thread(target=self._relay, args=[updates], daemon=True).start()

    def call(
        self, device: str, function: Callable[..., Any], args: tuple[Any, ...], timeout: float | None, resets: bool
    ) -> Any:
        try:
            self._pid = self._ready.result()  # starting up is not counted against the first call's time
            future = self._schedule(_run, device, function, args)
            return self._await_while_progressing(future, timeout) if resets and timeout else future.result(timeout)
        except TimeoutError:
            awaited = "progress" if resets else "answer"
            raise WorkerTimeoutError(f"no {awaited} from {device} within {timeout:g} s") from None
        except ProcessExpired as error:
            cause = signal.Signals(-error.exitcode).name if error.exitcode < 0 else f"exit code {error.exitcode}"
            crash = WorkerCrashedError(f"the worker process on {device} died ({cause})")
            crash.add_note(Path(self._output.name).read_text(errors="replace")[-4000:])
            raise crash from None

    def _await_while_progressing(self, future: Future[Any], timeout: float) -> Any:
        self._last_progress = time.monotonic()
        while (left := self._last_progress + timeout - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                return future.result(min(left, threading.TIMEOUT_MAX))
        return future.result(0)

    def _relay(self, updates: Connection) -> None:
        with updates, contextlib.suppress(EOFError, OSError):
            while True:
                update = updates.recv()
                self._last_progress = time.monotonic()
                progress.announce(update)

    def _schedule(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        with self._lock:
            if self._killed:
                raise CancelledError("the run was stopped")
            self._awaited = self._pool.schedule(function, args=args)
            return self._awaited

    def kill(self) -> None:
        with self._lock:
            self._killed = True
        self._pool.stop()
        self._awaited.cancel()  # a stopped pool would leave a caller in another thread waiting for ever
        for child in multiprocessing.active_children():
            if child.pid == self._pid:
                child.kill()  # a hung C call never gets to handle the pool's SIGTERM
        self._pool.join()
        self._sender.close()
        self._output.close()


# The rest runs in the worker.

_lifetime = contextlib.ExitStack()


def _start(output: str, updates: Connection, modules: Sequence[str]) -> None:
    with Path(output).open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leak with a warning
    _lifetime.enter_context(infrequent_gc())
    _lifetime.enter_context(switching_threads_often())
    _lifetime.enter_context(progress.listening(updates.send))
    threading.Thread(target=_die_with_parent, args=[output], daemon=True).start()
    with gc_paused(), contextlib.suppress(Exception):  # the call that needs a module will say what is wrong with it
        for module in ("torch", *modules):
            import_module(module)
    gc.freeze()  # what has been imported, or each full collection would stall the device to walk it


def _die_with_parent(output: str) -> None:
    """A killed run must not leave a process on the GPU."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    Path(output).unlink(missing_ok=True)
    os._exit(1)


def _run(name: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    import torch

    device = torch.device(name)
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return function(device, *args)
    except LayerproofError:
        raise
    except (Exception, SystemExit) as error:
        unforeseen = WorkerRaisedError(f"{type(error).__name__}: {error}")
        unforeseen.add_note(traceback.format_exc())
        raise unforeseen from None
    finally:
        if device.type == "cuda":
            _require_valid_context(name)


def _require_valid_context(device: str) -> None:
    """CUDA errors are sticky and surface late; this pins one on the call that caused it."""
    import torch

    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise WorkerCrashedError(f"the CUDA context on {device} is corrupt: {str(error).splitlines()[0]}") from None
