"""Tensors from files to a device, by many threads and through bounded buffers. Serves originals and shards alike."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import pairwise

import torch

from layerproof.io import host_to_device
from layerproof.io.ranges import ByteRange, OpenFiles, joined, pieces
from layerproof.io.scalars import read_scalars
from layerproof.io.tensors import DTYPES, WIDE_FLOATS, StoredTensor

HOST_PIECE_BYTES = 6 * 2**20  # what a thread reads at a time if the device is the CPU
THREADS = min(14, 2 * (os.cpu_count() or 1))  # one copies 2 to 7 GB/s out of the page cache, by the host
THREAD_BYTES = 4 * 2**20  # a read gets no more threads than this gives it, since each takes the GIL as it wakes
SMALL_BYTES = 2**18  # a read up to this size takes less time than handing it to a thread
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
        """The value of a one-element float tensor, without synchronising with the device."""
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

    @functools.cached_property
    def _copier(self) -> host_to_device.RingCopier | host_to_device.PlainCopier:
        return host_to_device.copier(self.device)

    def read(self, tensors: Iterable[StoredTensor]) -> Loaded:
        return self.start(tensors).result()

    def start(self, tensors: Iterable[StoredTensor]) -> Pending:
        """Begin reading and return at once. Reads are served in the order in which they were started.

        A small one is done here and now, so that a token's embedding does not queue behind the layers read ahead.
        """
        places, scalars, size = arrange(sorted(set(tensors), key=lambda tensor: (tensor.file, tensor.offset)))
        # Our threads read ahead. The system's own guesses beside theirs cost a cold disk a tenth of its rate.
        files = OpenFiles(readahead=False)
        ranges = joined(places.items())
        if size <= SMALL_BYTES:
            host = torch.empty(size, dtype=torch.uint8, device="cpu")
            files.fill(host.numpy().data, ranges)
            return Pending(Loaded(host.to(self.device), places, read_scalars(files.read, scalars)), [])
        loaded = Loaded(torch.empty(size, dtype=torch.uint8, device=self.device), places, {})
        work, values = self._fill(loaded.buffer, ranges, files), loaded.scalars
        return Pending(loaded, [*work, self._threads.submit(lambda: values.update(read_scalars(files.read, scalars)))])

    def start_ranges(self, ranges: Sequence[ByteRange]) -> Pending:
        """As `start`, for bytes that need not be whole tensors. They are ordered by place."""
        buffer = torch.empty(ranges[-1].place + ranges[-1].length, dtype=torch.uint8, device=self.device)
        return Pending(Loaded(buffer, {}, {}), self._fill(buffer, ranges, OpenFiles(readahead=False)))

    def _fill(self, buffer: torch.Tensor, ranges: Sequence[ByteRange], files: OpenFiles) -> list[Future[None]]:
        fill = self._copier.plan(ranges, files) if self.device.type == "cuda" else _plan_on_host(ranges, files)
        # Each thread holds the buffer while it writes, in case the caller gives up, and lets go before it is done, so
        # that the caller can free it at once.
        held = [buffer] * min(THREADS, -(-len(buffer) // THREAD_BYTES))
        return [self._threads.submit(lambda: fill(held.pop())) for _ in range(len(held))]


def arrange(tensors: Iterable[StoredTensor]) -> tuple[dict[StoredTensor, int], list[StoredTensor], int]:
    """The places of these tensors in a buffer, the one-element floats that get none, and the buffer's size."""
    places, scalars, size = {}, [], 0
    for tensor in tensors:
        if tensor.dtype in WIDE_FLOATS and tensor.numel == 1:
            scalars.append(tensor)
        else:
            places[tensor] = size
            size += tensor.length + -tensor.length % ALIGNMENT
    return places, scalars, size


def _plan_on_host(ranges: Sequence[ByteRange], files: OpenFiles) -> Callable[[torch.Tensor], None]:
    queue = enumerate(pieces(ranges, HOST_PIECE_BYTES))  # shared by the threads

    def fill(target: torch.Tensor) -> None:
        for number, piece in queue:
            files.fill(target.numpy().data[number * HOST_PIECE_BYTES :], piece)

    return fill


@functools.cache
def reader_for(device: torch.device) -> Reader:
    """One reader a device, since pinning its buffers takes longer than most reads."""
    return Reader(device)
