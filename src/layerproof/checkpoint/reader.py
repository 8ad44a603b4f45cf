"""Tensors from files to a device, by many threads and through bounded buffers. Serves originals and shards alike."""

import functools
import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import cycle, pairwise

import torch

from layerproof.checkpoint.scalars import read_scalars
from layerproof.checkpoint.spans import OpenFiles, Span, pieces
from layerproof.checkpoint.tensors import DTYPES, WIDE_FLOATS, StoredTensor

# What one thread reads and copies at a time. Smaller pieces are bound by the GIL, which every system call and every
# torch call hands over, and larger ones fall out of the CPU's cache before the GPU has fetched them.
PIECE_BYTES = 6 * 2**20
THREADS = min(12, 2 * (os.cpu_count() or 1))  # one copies 2 to 7 GB/s out of the page cache, by the host
SMALL_SHARE = 1 / 24  # of a piece: a read up to this size takes less time than handing it to a thread
ALIGNMENT = 256  # as a fresh allocation's: cuBLAS picks its kernel, and so its rounding, by the address

Piece = tuple[torch.Tensor, list[Span]]  # a part of the buffer, and the reads that fill it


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
    work: list[Future[None]]

    def result(self) -> Loaded:
        wait(self.work)
        for part in self.work:
            part.result()
        return self.loaded


class Reader:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="reader")
        self._own = threading.local()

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
        # Our threads read ahead. The system's own guesses beside theirs cost a cold disk a tenth of its rate.
        files, reads = OpenFiles(os.POSIX_FADV_RANDOM), pieces(places.items(), PIECE_BYTES)
        if size <= SMALL_SHARE * PIECE_BYTES:
            host = torch.empty(size, dtype=torch.uint8, device="cpu")
            _fill(((host, spans) for spans in reads), files)
            return Pending(Loaded(host.to(self.device), places, read_scalars(files.read, scalars)), [])
        with torch.inference_mode(False):  # the mode is per thread, and other threads are to write here
            loaded = Loaded(torch.empty(size, dtype=torch.uint8, device=self.device), places, {})
            queue = iter(list(zip(loaded.buffer.split(PIECE_BYTES), reads, strict=True)))  # shared by the threads
        if self.device.type == "cuda":
            # The allocator hands out memory that kernels already queued may still use.
            vacated = torch.cuda.current_stream(self.device).record_event()
            fill = functools.partial(self._upload, queue, files, vacated)
        else:
            fill = functools.partial(_fill, queue, files)
        work = [self._threads.submit(lambda: loaded.scalars.update(read_scalars(files.read, scalars)))]
        return Pending(loaded, work + [self._threads.submit(fill) for _ in range(min(THREADS, len(reads)))])

    def _upload(self, queue: Iterator[Piece], files: OpenFiles, vacated: torch.cuda.Event) -> None:
        if not hasattr(self._own, "uplink"):
            self._own.uplink = _Uplink(self.device)
        self._own.uplink.carry(queue, files, vacated)


def _fill(queue: Iterator[Piece], files: OpenFiles) -> None:
    for target, spans in queue:
        files.fill(target.numpy().data, spans)


class _Uplink:
    """One thread's way to a GPU: a stream, and two pinned buffers, so that one is read into as the other is copied."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        self._stream = torch.cuda.Stream(device)
        torch.cuda.set_stream(self._stream)
        buffers = torch.empty(2, PIECE_BYTES, dtype=torch.uint8, pin_memory=True)
        self._turns = cycle([(pinned, pinned.numpy().data) for pinned in buffers])

    def carry(self, queue: Iterator[Piece], files: OpenFiles, vacated: torch.cuda.Event) -> None:
        """Returns once the queue is empty and what this thread took from it has arrived."""
        self._stream.wait_event(vacated)
        try:
            for (target, spans), (pinned, memory) in zip(queue, self._turns, strict=False):
                files.fill(memory, spans)
                if not self._stream.query():  # the copy from the other buffer, which is the next to be read into
                    self._stream.synchronize()
                size = target.shape[0]
                target.copy_(pinned if size == PIECE_BYTES else pinned[:size], non_blocking=True)
        finally:
            self._stream.synchronize()


@functools.cache
def reader_for(device: torch.device) -> Reader:
    """One reader a device, since pinning its buffers takes longer than most reads."""
    return Reader(device)
