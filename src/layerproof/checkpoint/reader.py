"""Tensors from files to a device, by many threads and through bounded buffers. Serves originals and shards alike."""

import functools
import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from layerproof.checkpoint.scalars import read_scalars
from layerproof.checkpoint.tensors import DTYPES, WIDE_FLOATS, StoredTensor
from layerproof.errors import TransientError

PIECE_BYTES = 8 * 2**20  # what one thread reads and copies at a time, and so the size of its pinned buffer
THREADS = min(16, 2 * (os.cpu_count() or 1))
ALIGNMENT = 256  # as a fresh allocation's: cuBLAS picks its kernel, and so its rounding, by the address


class _Span(NamedTuple):
    file: str
    offset: int
    length: int
    place: int  # in the buffer


@dataclass(frozen=True)
class Loaded:
    """Tensors in one buffer, which lives as long as any view of it."""

    buffer: torch.Tensor  # uint8
    places: dict[StoredTensor, int]
    scalars: dict[StoredTensor, list[float]]

    def __getitem__(self, tensor: StoredTensor) -> torch.Tensor:
        dtype = DTYPES[tensor.dtype]
        place = self.places[tensor]
        data = self.buffer[place : place + tensor.length].view(getattr(torch, dtype.torch_name))
        return data.view(tensor.shape if dtype.bits >= 8 else (*tensor.shape[:-1], -1))

    def scalar(self, tensor: StoredTensor) -> float:
        """The value of a one-element float tensor. It was kept on the host, so asking does not stall the GPU."""
        return self.scalars[tensor][0]


@dataclass(frozen=True)
class Pending:
    loaded: Loaded
    pieces: list[Future[None]]

    def result(self) -> Loaded:
        wait(self.pieces)
        for piece in self.pieces:
            piece.result()
        return self.loaded


class Reader:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="reader")
        self._staging = threading.local()

    def read(self, tensors: Iterable[StoredTensor]) -> Loaded:
        return self.start(tensors).result()

    def start(self, tensors: Iterable[StoredTensor]) -> Pending:
        """Begin reading and return at once. Reads are served in the order in which they were started."""
        places, size = {}, 0
        for tensor in sorted(set(tensors), key=lambda tensor: (tensor.file, tensor.offset)):
            places[tensor] = size
            size += tensor.length + -tensor.length % ALIGNMENT
        buffer = torch.empty(size, dtype=torch.uint8, device=self.device)
        # The allocator may hand out memory that kernels already queued on this stream still use.
        free = torch.cuda.current_stream(self.device).record_event() if buffer.is_cuda else None
        pieces = [self._threads.submit(self._fill, buffer, spans, free) for spans in _pieces(places)]
        scalars = read_scalars(read_bytes, (t for t in places if t.dtype in WIDE_FLOATS and t.numel == 1))
        return Pending(Loaded(buffer, places, scalars), pieces)

    def _fill(self, buffer: torch.Tensor, spans: list[_Span], free: torch.cuda.Event | None) -> None:
        start, stop = spans[0].place, spans[-1].place + spans[-1].length
        with torch.inference_mode():  # the mode is per thread, and the caller's buffer may have been made in it
            if free is None:
                _read_spans(spans, buffer[start:stop].numpy().data, start)
                return
            pinned, stream = self._thread_staging()
            _read_spans(spans, pinned.numpy().data, start)
            with torch.cuda.stream(stream):
                stream.wait_event(free)
                buffer[start:stop].copy_(pinned[: stop - start])  # returns once the copy is done

    def _thread_staging(self) -> tuple[torch.Tensor, torch.cuda.Stream]:
        if not hasattr(self._staging, "pinned"):
            torch.cuda.set_device(self.device)
            self._staging.pinned = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=True)
            self._staging.stream = torch.cuda.Stream(self.device)
        return self._staging.pinned, self._staging.stream


@functools.cache
def reader_for(device: torch.device) -> Reader:
    """One reader a device, since pinning its buffers takes longer than most reads."""
    return Reader(device)


def _pieces(places: dict[StoredTensor, int]) -> Iterator[list[_Span]]:
    """The reads that fill each PIECE_BYTES of the buffer, with neighbours in a file joined."""
    piece: list[_Span] = []
    for tensor, place in places.items():
        done = 0
        while done < tensor.length:
            here = place + done
            span = _Span(
                tensor.file, tensor.offset + done, min(tensor.length - done, PIECE_BYTES - here % PIECE_BYTES), here
            )
            done += span.length
            if piece and here // PIECE_BYTES != piece[0].place // PIECE_BYTES:
                yield piece
                piece = []
            last = piece[-1] if piece else None
            if last and (last.file, last.offset + last.length, last.place + last.length) == (
                span.file,
                span.offset,
                here,
            ):
                piece[-1] = last._replace(length=last.length + span.length)
            else:
                piece.append(span)
    if piece:
        yield piece


def _read_spans(spans: list[_Span], into: memoryview, start: int) -> None:
    for span in spans:
        _read_into(span.file, span.offset, into[span.place - start :][: span.length])


def read_bytes(file: str, offset: int, length: int) -> bytes:
    data = bytearray(length)
    _read_into(file, offset, memoryview(data))
    return bytes(data)


def _read_into(file: str, offset: int, into: memoryview) -> None:
    try:
        descriptor = os.open(file, os.O_RDONLY)
        try:
            while into:
                count = os.preadv(descriptor, [into], offset)
                if count == 0:
                    raise TransientError(f"{Path(file).name} became shorter while it was being read")
                into, offset = into[count:], offset + count
        finally:
            os.close(descriptor)
    except OSError as error:
        raise TransientError(f"cannot read {file}: {error.strerror}") from error
