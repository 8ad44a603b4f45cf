"""The Python side of ring.c. It is built where it is used, as Triton's launchers are, so the wheel stays pure."""

import ctypes
import functools
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import torch

from layerproof.core.errors import CannotRunError
from layerproof.io.ranges import ByteRange, OpenFiles, cut_short, reading

log = logging.getLogger(__name__)


class Driver(ctypes.Structure):
    _fields_ = [(name, c_void_p) for name in ("bind", "hold", "copy", "record", "wait")]


class _Failure(ctypes.Structure):
    _fields_ = [(name, c_int64) for name in ("driver_error", "span", "read_error")]


class Ring:
    """One slot of `pieces` pieces for each event, laid end to end at `memory`. The caller keeps all that it names."""

    def __init__(
        self, driver: Driver, context: int, stream: int, memory: int, events: Sequence[int], pieces: int, piece: int
    ) -> None:
        slots = len(events)
        self._state = ctypes.create_string_buffer(_library().ring_size(slots))
        handles = (c_void_p * slots)(*events)
        _library().open_ring(self._state, driver, context, stream, memory, handles, slots, pieces * piece, piece)

    def plan(self, ranges: Sequence[ByteRange], files: OpenFiles, target_free: int) -> Callable[[int], None]:
        """Returns the function that the reading threads call with the target's address. Ranges are by place."""
        table = np.array([(files.descriptor(file), *rest) for file, *rest in ranges], np.int64)
        load = ctypes.create_string_buffer(_library().load_size())
        _library().open_load(load, table.ctypes.data, len(table), target_free)

        def run_load(target: int, _kept_alive: object = (table, files)) -> None:
            failure = _library().run_load(self._state, load, target)
            if failure.driver_error:
                raise RuntimeError(f"CUDA error {failure.driver_error} in a copy to the GPU")
            if failure.span >= 0:
                file, number = ranges[failure.span].file, failure.read_error
                with reading(file):
                    raise OSError(number, os.strerror(number)) if number else cut_short(file)

        return run_load


@functools.cache
def why_no_ring() -> str | None:
    """Why the ring cannot be used on this machine, if it cannot."""
    try:
        _library()
        cuda_driver()
    except (CannotRunError, OSError) as error:
        return str(error).rstrip(".")
    return None


def can_use_triton(device: torch.device) -> bool:
    """Triton builds its launchers as the ring is built, so where that fails, plain torch does its work."""
    return device.type == "cuda" and why_no_ring() is None


def warn_if_no_ring() -> None:
    """Call this in the run's own process: the reader runs in a worker, whose log nobody sees."""
    if why := why_no_ring():
        log.warning("Weights are read with plain pinned copies and decoded without Triton, which is slower. %s.", why)


def cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _library() -> ctypes.CDLL:
    library = built(Path(__file__).with_suffix(".c"))
    library.ring_size.argtypes, library.ring_size.restype = [c_size_t], c_size_t
    library.load_size.restype = c_size_t
    library.open_ring.argtypes = [c_void_p, POINTER(Driver), *[c_void_p] * 4, *[c_int64] * 3]
    library.open_load.argtypes = [c_void_p, c_void_p, c_int64, c_void_p]
    library.run_load.argtypes, library.run_load.restype = [c_void_p] * 3, _Failure
    return library


COMPILERS = ("cc", "gcc", "clang")


def built(source: Path) -> ctypes.CDLL:
    """Its functions run without the GIL. Building takes less time than a cache would be worth."""
    compiler = _compiler()
    if compiler is None:
        raise CannotRunError("The fast reader needs a C compiler. Install gcc, or name one in CC.")
    with tempfile.TemporaryDirectory(prefix="layerproof-") as folder:
        library = Path(folder, f"{source.stem}.so")
        try:
            command = [*shlex.split(compiler), "-O2", "-shared", "-fPIC", "-pthread", str(source), "-o", str(library)]
            subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            said = " ".join((getattr(error, "stderr", "") or str(error)).split())
            raise CannotRunError(f"{compiler} cannot build {source.name}: {said[:300]}") from error
        try:
            return ctypes.CDLL(str(library))
        except OSError as error:
            raise CannotRunError(f"Cannot load {error}. Point TMPDIR at a folder that allows execution.") from error


def _compiler() -> str | None:
    return os.environ.get("CC") or next(filter(shutil.which, COMPILERS), None)
