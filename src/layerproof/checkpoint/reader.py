"""Tensors from files to a device, by many threads and through bounded buffers. Serves originals and shards alike.

The rate is soon limited by the GIL, which every system call and every torch call hands over. So a
thread makes just two such calls for each piece: one read and one copy.
"""

import functools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch

from layerproof.checkpoint.scalars import read_scalars
from layerproof.checkpoint.tensors import DTYPES, WIDE_FLOATS, StoredTensor
from layerproof.errors import TransientError

# What one thread reads and copies at a time, through a pinned buffer of this size. On an H100 host 16 MiB was a quarter
# slower, and 32 MiB a third.
PIECE_BYTES = 8 * 2**20
THREADS = min(12, 2 * (os.cpu_count() or 1))  # on 16 cores, both 8 and 16 were slower
SMALL_SHARE = 1 / 32  # of a piece: a read up to this size takes less time than handing it to a thread
ALIGNMENT = 256  # as a fresh allocation's: cuBLAS picks its kernel, and so its rounding, by the address


@dataclass(frozen=True)
class Loaded:
    """Tensors in one buffer, which lives as long as any view of it. One-element floats stay on the host."""

    buffer: torch.Tensor  # uint8
    places: dict[StoredTensor, int]
    scalars: dict[StoredTensor, list[float]]

    def __getitem__(self, tensor: StoredTensor) -> torch.Tensor:
        bits, name = DTYPES[tensor.dtype]
        if tensor in self.scalars:
            value = self.buffer.new_full(tensor.shape, self.scalar(tensor), dtype=torch.float64)
            return value.to(getattr(torch, name))
        return self.raw(tensor).view(getattr(torch, name)).view(tensor.shape if bits >= 8 else (*tensor.shape[:-1], -1))

    def raw(self, tensor: StoredTensor) -> torch.Tensor:
        """Its bytes, flat."""
        view = self._views[tensor]
        return view[: tensor.length] if tensor.length % ALIGNMENT else view

    def scalar(self, tensor: StoredTensor) -> float:
        """The value of a one-element float tensor, without a word to the device."""
        return self.scalars[tensor][0]

    @functools.cached_property
    def _views(self) -> dict[StoredTensor, torch.Tensor]:
        sizes = [stop - start for start, stop in pairwise([*self.places.values(), len(self.buffer)])]
        return dict(zip(self.places, self.buffer.split_with_sizes(sizes), strict=True))


@dataclass(frozen=True)
class Pending:
    loaded: Loaded
    pieces: list[Future[None]]

    def result(self) -> Loaded:
        wait(self.pieces)
        for piece in self.pieces:
            piece.result()
        return self.loaded


class OpenFiles:
    """Each file is opened once, for any number of threads, and closed when the last of them lets go of this."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}

    def read(self, file: str, offset: int, length: int) -> bytes:
        data = bytearray(length)
        self.read_into(file, offset, memoryview(data))
        return bytes(data)

    def read_into(self, file: str, offset: int, into: memoryview) -> None:
        try:
            if file not in self._descriptors:
                self._descriptors[file] = descriptor = os.open(file, os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)
            while into:
                count = os.preadv(self._descriptors[file], [into], offset)
                if count == 0:
                    raise TransientError(f"{file} became shorter while it was being read")
                into, offset = into[count:], offset + count
        except OSError as error:
            raise TransientError(f"cannot read {file}: {error.strerror}") from error


class _Span(NamedTuple):
    file: str
    offset: int
    length: int
    place: int  # in the piece


class _Vacancy:
    """The allocator hands out memory that kernels already queued may still use. This waits for them, once."""

    def __init__(self, device: torch.device) -> None:
        self._event: torch.cuda.Event | None = torch.cuda.current_stream(device).record_event()

    def wait(self) -> None:
        if (event := self._event) is not None:
            event.synchronize()
            self._event = None


class Reader:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="reader")
        self._staging = threading.local()

    def read(self, tensors: Iterable[StoredTensor]) -> Loaded:
        return self.start(tensors).result()

    def start(self, tensors: Iterable[StoredTensor]) -> Pending:
        """Begin reading and return at once. Reads are served in the order in which they were started.

        A small one is done here and now, so that a token's embedding does not queue behind the layers read ahead.
        """
        places, scalars, size = {}, [], 0
        for tensor in sorted(set(tensors), key=lambda tensor: (tensor.file, tensor.offset)):
            if tensor.dtype in WIDE_FLOATS and tensor.numel == 1:
                scalars.append(tensor)
            else:
                places[tensor] = size
                size += tensor.length + -tensor.length % ALIGNMENT
        if size <= SMALL_SHARE * PIECE_BYTES:
            files, host = OpenFiles(), torch.empty(size, dtype=torch.uint8, device="cpu")
            for spans in _pieces(places):
                self._fill(host, spans, files, None)
            return Pending(Loaded(host.to(self.device), places, read_scalars(files.read, scalars)), [])
        with torch.inference_mode(False):  # the mode is per thread, and other threads are to write here
            loaded = Loaded(torch.empty(size, dtype=torch.uint8, device=self.device), places, {})
            targets = loaded.buffer.split(PIECE_BYTES) if size else ()
        files, vacancy = OpenFiles(), _Vacancy(self.device) if self.device.type == "cuda" else None
        pieces = [self._threads.submit(lambda: loaded.scalars.update(read_scalars(files.read, scalars)))]
        for target, spans in zip(targets, _pieces(places), strict=True):
            pieces.append(self._threads.submit(self._fill, target, spans, files, vacancy))
        return Pending(loaded, pieces)

    def _fill(self, target: torch.Tensor, spans: list[_Span], files: OpenFiles, vacancy: _Vacancy | None) -> None:
        pinned, memory = self._pinned_buffer() if vacancy else (target, target.numpy().data)
        for span in spans:
            files.read_into(span.file, span.offset, memory[span.place : span.place + span.length])
        if vacancy:
            vacancy.wait()
            size = target.shape[0]
            target.copy_(pinned if size == PIECE_BYTES else pinned[:size])  # returns once the copy is done

    def _pinned_buffer(self) -> tuple[torch.Tensor, memoryview]:
        """This thread's, which also gets a stream of its own."""
        if not hasattr(self._staging, "pinned"):
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(torch.cuda.Stream(self.device))
            self._staging.pinned = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=True)
            self._staging.memory = self._staging.pinned.numpy().data
        return self._staging.pinned, self._staging.memory


@functools.cache
def reader_for(device: torch.device) -> Reader:
    """One reader a device, since pinning its buffers takes longer than most reads."""
    return Reader(device)


def _pieces(places: dict[StoredTensor, int]) -> Iterable[list[_Span]]:
    """The reads that fill each PIECE_BYTES of the buffer, with neighbours in a file joined."""
    pieces: dict[int, list[_Span]] = {}
    for file, offset, length, place in _joined(places):
        while length:
            number, within = divmod(place, PIECE_BYTES)
            part = min(length, PIECE_BYTES - within)
            pieces.setdefault(number, []).append(_Span(file, offset, part, within))
            offset, length, place = offset + part, length - part, place + part
    return pieces.values()


def _joined(places: dict[StoredTensor, int]) -> Iterator[_Span]:
    run = _Span("", 0, 0, 0)
    for tensor, place in places.items():
        if (tensor.file, tensor.offset, place) == (run.file, run.offset + run.length, run.place + run.length):
            run = _Span(run.file, run.offset, run.length + tensor.length, run.place)
        else:
            yield run
            run = _Span(tensor.file, tensor.offset, tensor.length, place)
    yield run
