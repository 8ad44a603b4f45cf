"""From files to a GPU, through pinned buffers that are few and small enough to stay in the CPU's cache.

Once they outgrow it, every byte crosses the host's memory three times and not once. But pieces this small are 30,000 a
second, and in Python each would take the GIL from the thread that launches kernels. So the loop is in uplink.c.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p
from pathlib import Path

import numpy as np
import torch

from layerproof.checkpoint.spans import OpenFiles, Span, cut_short, reading
from layerproof.device.native import built
from layerproof.errors import CannotRunError

# Two for each thread. At 0.5 MiB the driver's calls are the limit, and at 4 MiB the cache; each costs a third.
PIECE_BYTES = 3 * 2**19


class Driver(ctypes.Structure):
    _fields_ = [(name, c_void_p) for name in ("copy", "record", "wait", "hold")]


class Lane(ctypes.Structure):
    _fields_ = [
        ("stream", c_void_p),
        ("buffers", c_void_p * 2),
        ("copied", c_void_p * 2),
        ("size", c_int64),
        ("turn", c_int64),
    ]


class _Load(ctypes.Structure):
    _fields_ = [
        ("spans", c_void_p),
        ("count", c_int64),
        ("target", c_void_p),
        ("vacated", c_void_p),
        ("claimed", c_int64),
        ("announced", c_int64),
    ]


class Load:
    """Reads that fill the memory at `target`, for any number of threads to share."""

    def __init__(self, spans: Sequence[Span], files: OpenFiles, target: int, vacated: int) -> None:
        self._spans, self._files = spans, files  # which closes them once it is let go of
        self._table = np.array([(files.descriptor(file), *rest) for file, *rest in spans], np.int64)
        self._shared = _Load(self._table.ctypes.data, len(spans), target, vacated)
        self._carry = _carry()

    def carry(self, driver: Driver, lane: Lane) -> None:
        """Returns once nothing is left to read, and this thread's copies are queued."""
        status = self._carry(driver, lane, self._shared)
        if status > 0:
            raise RuntimeError(f"CUDA error {status} in a copy to the GPU")
        if status < 0:
            file, number = self._spans[~status].file, ctypes.get_errno()
            with reading(file):
                raise OSError(number, os.strerror(number)) if number else cut_short(file)


class Uplink:
    """The way to one GPU: a stream, and a lane for each thread that uses it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._driver = device, torch.cuda.Stream(device), _driver()
        self._own = threading.local()

    def plan(self, target: torch.Tensor, spans: Sequence[Span], files: OpenFiles) -> Callable[[], None]:
        """What each thread is to call. `target` must be kept until they all have, and `drain` has returned."""
        # The allocator hands out memory that kernels already queued may still use.
        vacated = torch.cuda.current_stream(self._device).record_event()
        return functools.partial(self._carry, Load(spans, files, target.data_ptr(), vacated.cuda_event), vacated)

    def drain(self) -> None:
        """Waits for the copies that are queued by now."""
        torch.cuda.set_device(self._device)
        self._stream.record_event().synchronize()

    def _carry(self, load: Load, _kept: torch.cuda.Event) -> None:
        own = self._own
        if not hasattr(own, "lane"):
            torch.cuda.set_device(self._device)
            own.buffers = torch.empty(2, PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            own.copied = [self._stream.record_event() for _ in own.buffers]
            buffers, copied = [row.data_ptr() for row in own.buffers], [event.cuda_event for event in own.copied]
            own.lane = Lane(self._stream.cuda_stream, tuple(buffers), tuple(copied), PIECE_BYTES)
        load.carry(self._driver, own.lane)


@functools.cache
def _carry() -> Callable[[Driver, Lane, _Load], int]:
    function = built(Path(__file__).with_suffix(".c")).carry
    function.argtypes, function.restype = [ctypes.POINTER(kind) for kind in (Driver, Lane, _Load)], c_int64
    return function


def _driver() -> Driver:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise CannotRunError(f"Loading weights to a GPU needs NVIDIA's driver: {error}.") from error
    functions = cuda.cuMemcpyHtoDAsync_v2, cuda.cuEventRecord, cuda.cuEventSynchronize, cuda.cuStreamWaitEvent
    return Driver(*(ctypes.cast(function, c_void_p) for function in functions))
