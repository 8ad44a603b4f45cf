"""A reader that hashes what it reads, so that a measurement and its digest are of the very same bytes.

A digest is made of the hashes of fixed pieces, so whole pieces are read, and the tensors asked for are gathered from
them on the device. A caller that goes through the tensors roughly in order has each piece read once.
"""

import bisect
import functools
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from operator import attrgetter

import torch
from blake3 import blake3

from layerproof.core.errors import TransientError
from layerproof.io.ranges import ByteRange, joined
from layerproof.io.reader import ALIGNMENT, Loaded, Pending, Reader, arrange, reader_for
from layerproof.io.ring import can_use_triton
from layerproof.io.scalars import floats
from layerproof.io.tensors import StoredTensor
from layerproof.store import digests
from layerproof.store.layout import Layout

HASH_BYTES = 32
UNASKED_AT_ONCE = 64  # pieces that nobody asked for, which are read only to be hashed

AddressRange = tuple[int, int]  # an address and a length; a piece begins at its number times the size of a piece


class _Piece:
    """Its content is a buffer and its place there or, until that is filled, the function that waits and sets it."""

    def __init__(self, length: int, receive: Callable[[], None]) -> None:
        self.length = length
        self.content: Callable[[], None] | tuple[torch.Tensor, int] = receive

    def on_device(self) -> tuple[torch.Tensor, int]:
        while not isinstance(self.content, tuple):
            self.content()
        return self.content

    @functools.cached_property
    def on_host(self) -> memoryview:
        buffer, place = self.on_device()
        return buffer[place : place + self.length].cpu().numpy().data


@dataclass(frozen=True)
class _PendingGather(Pending):
    gather: Callable[[], Loaded]

    def result(self) -> Loaded:
        return self.gather()


class HashingReader(Reader):
    """Serves the tensors of `layouts`, whole or by rows, to one thread."""

    def __init__(self, device: torch.device, layouts: Sequence[Layout]) -> None:
        super().__init__(device)
        self._runs: list[ByteRange] = []  # of all the layouts, in order; a run's `place` is its address
        self._lengths: list[int] = []  # of the pieces
        self._layouts: list[tuple[Layout, range]] = []  # each with the numbers of its pieces
        self._shifts: dict[tuple[str, str], int] = {}  # by file and name: from an offset in the file to an address
        for layout in layouts:
            if same := next((known for known in self._layouts if known[0] == layout), None):  # it is its own source
                self._layouts.append(same)
                continue
            first, size = len(self._lengths), layout.size - len(layout.header)
            addresses = [(tensor, first * digests.PIECE_BYTES + place) for tensor, place in layout.places()]
            self._runs += joined(addresses)
            self._lengths += [stop for _, _, stop in _slices(0, size)]
            self._layouts.append((layout, range(first, len(self._lengths))))
            self._shifts |= {(tensor.file, tensor.name): address - tensor.offset for tensor, address in addresses}
        # Of each read, and on the device, so that nothing waits for them until the end.
        self._hashes = [torch.empty(0, HASH_BYTES, dtype=torch.uint8, device=device)]
        self._rows: dict[int, int] = {}  # by a piece's number, its row among all those hashes
        self._padding = torch.zeros(ALIGNMENT, dtype=torch.uint8, device=device)
        self._left_over: dict[int, _Piece] = {}  # pieces of which the last read took only a part

    def start(self, tensors: Iterable[StoredTensor]) -> Pending:
        addresses = {tensor: self._shifts[tensor.file, tensor.name] + tensor.offset for tensor in tensors}
        places, scalars, _ = arrange(sorted(addresses, key=addresses.__getitem__))
        spans = _contiguous((addresses[tensor], tensor.length) for tensor in places)
        # A layout aligns each scalar, so none lies across two pieces.
        scalar_places = {scalar: divmod(addresses[scalar], digests.PIECE_BYTES) for scalar in scalars}
        taken = Counter({number: 0 for number, _ in scalar_places.values()})
        for span in spans:
            for number, start, stop in _slices(*span):
                taken[number] += stop - start
        in_part = {number for number in taken if taken[number] < self._lengths[number]}
        pieces = self._left_over | self._start(taken.keys() - self._left_over.keys(), in_part)
        self._left_over = {number: pieces[number] for number in in_part}

        def gather() -> Loaded:
            values = {
                scalar: floats(pieces[number].on_host[start : start + scalar.length], scalar.dtype)
                for scalar, (number, start) in scalar_places.items()
            }
            return Loaded(self._joined(spans, pieces), places, values)

        return _PendingGather(Loaded(torch.empty(0), places, {}), [], gather)

    def digests(self) -> list[str]:
        """Of each layout. What was never asked for is read now."""
        unasked = [number for number in range(len(self._lengths)) if number not in self._rows]
        for first in range(0, len(unasked), UNASKED_AT_ONCE):
            self._start(unasked[first : first + UNASKED_AT_ONCE])[unasked[first]].on_device()
        hashes = torch.cat(self._hashes).cpu().numpy()[[self._rows[number] for number in range(len(self._lengths))]]
        return [digests.digest_from(layout, [hashes[own.start : own.stop].tobytes()]) for layout, own in self._layouts]

    def _start(self, wanted: Iterable[int], kept: Container[int] = ()) -> dict[int, _Piece]:
        """Reads them into one buffer, the short ones last. Those to be `kept` are copied out, so that it can go."""
        numbers = sorted(wanted, key=lambda number: (-self._lengths[number], number))
        if not numbers:
            return {}
        lengths = [self._lengths[number] for number in numbers]
        places = dict(zip(numbers, accumulate(lengths, initial=0), strict=False))
        spans = _contiguous((number * digests.PIECE_BYTES, self._lengths[number]) for number in numbers)
        pending = reader_for(self.device).start_ranges(list(self._ranges(spans)))

        def receive() -> None:
            buffer = pending.result().buffer
            self._record(numbers, _hashes(buffer, lengths))
            for (number, place), length in zip(places.items(), lengths, strict=True):
                copied = number in kept
                pieces[number].content = (buffer[place : place + length].clone(), 0) if copied else (buffer, place)

        pieces = {number: _Piece(self._lengths[number], receive) for number in numbers}
        return pieces

    def _record(self, numbers: list[int], hashes: torch.Tensor) -> None:
        if read_before := self._rows.keys() & numbers:
            earlier, now = torch.cat(self._hashes).cpu(), hashes.cpu()
            for number in read_before:
                if not torch.equal(earlier[self._rows[number]], now[numbers.index(number)]):
                    file = self._run_at(number * digests.PIECE_BYTES).file
                    raise TransientError(f"{file} changed while it was read.")
        self._rows.update(zip(numbers, count(sum(map(len, self._hashes)))))
        self._hashes.append(hashes)

    def _ranges(self, spans: Iterable[AddressRange]) -> Iterator[ByteRange]:
        """The reads that put the spans end to end."""
        place = 0
        for address, left in spans:
            while left:
                run = self._run_at(address)
                length = min(left, run.place + run.length - address)
                yield ByteRange(run.file, run.offset + address - run.place, length, place)
                address, place, left = address + length, place + length, left - length

    def _run_at(self, address: int) -> ByteRange:
        return self._runs[bisect.bisect(self._runs, address, key=attrgetter("place")) - 1]

    def _joined(self, spans: Iterable[AddressRange], pieces: Mapping[int, _Piece]) -> torch.Tensor:
        """The spans in one buffer, each padded as `arrange` has it."""
        padding = self._padding
        parts = [(padding, 0, 0)]  # each a buffer with a start and a stop, since a torch call a piece would be slow
        for address, length in spans:
            for number, start, stop in _slices(address, length):
                buffer, place = pieces[number].on_device()
                last, last_start, last_stop = parts[-1]
                if last is buffer and last_stop == place + start:
                    parts[-1] = buffer, last_start, place + stop
                else:
                    parts.append((buffer, place + start, place + stop))
            parts.append((padding, 0, -length % ALIGNMENT))
        return torch.cat([buffer[start:stop] for buffer, start, stop in parts if stop > start] or [padding[:0]])


def _hashes(buffer: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    """A row for each piece. A GPU hashes the whole pieces, with which the buffer begins, and the host any others."""
    found, size = [], digests.PIECE_BYTES
    whole = lengths.count(size) if can_use_triton(buffer.device) else 0
    if whole:
        from layerproof.store import triton_blake3  # a CPU build of torch may have no Triton

        found.append(triton_blake3.hashes(buffer[: whole * size].view(whole, size)))
    if lengths[whole:]:
        pieces = buffer[whole * size :].cpu().split_with_sizes(lengths[whole:])
        on_host = [list(blake3(piece.numpy().data, max_threads=blake3.AUTO).digest()) for piece in pieces]
        found.append(buffer.new_tensor(on_host))
    return torch.cat(found)  # always a copy, or each read's trees would stay on the GPU


def _contiguous(tensors: Iterable[AddressRange]) -> list[AddressRange]:
    """Joins neighbours that need no padding between them."""
    spans: list[AddressRange] = []
    for address, length in tensors:
        if spans and sum(spans[-1]) == address and spans[-1][1] % ALIGNMENT == 0:
            spans[-1] = spans[-1][0], spans[-1][1] + length
        else:
            spans.append((address, length))
    return spans


def _slices(address: int, length: int) -> Iterator[tuple[int, int, int]]:
    """The number of each piece that the span touches, and where it starts and stops in that piece."""
    while length:
        number, start = divmod(address, digests.PIECE_BYTES)
        size = min(length, digests.PIECE_BYTES - start)
        yield number, start, start + size
        address, length = address + size, length - size
