"""A reader that hashes what it reads, so that a measurement and its digest are of the very same bytes.

A digest is made of the hashes of fixed pieces, so whole pieces are read, and the tensors asked for are gathered from
them on the device. A caller that goes through the tensors roughly in order has each piece read once.
"""

import bisect
import functools
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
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

UNASKED_AT_ONCE = 64  # pieces that nobody asked for, which are read only to be hashed

AddressRange = tuple[int, int]  # an address and a length; a piece begins at its number times the size of a piece


class _Piece:
    """Its content is its bytes or, until they arrive, the function that waits for them and sets it."""

    def __init__(self, receive: Callable[[], None]) -> None:
        self.content: Callable[[], None] | torch.Tensor = receive

    def on_device(self) -> torch.Tensor:
        while not isinstance(self.content, torch.Tensor):
            self.content()
        return self.content

    @functools.cached_property
    def on_host(self) -> memoryview:
        return self.on_device().cpu().numpy().data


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
        self._hashes: dict[int, torch.Tensor] = {}  # on the device, so that nothing waits for them until the end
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
        unasked = [number for number in range(len(self._lengths)) if number not in self._hashes]
        for first in range(0, len(unasked), UNASKED_AT_ONCE):
            self._start(unasked[first : first + UNASKED_AT_ONCE])[unasked[first]].on_device()
        return [digests.digest_from(layout, self._hashes_on_host(own)) for layout, own in self._layouts]

    def _hashes_on_host(self, numbers: range) -> Iterable[bytes]:
        return map(bytes, torch.stack([self._hashes[number] for number in numbers]).tolist() if numbers else ())

    def _start(self, wanted: Iterable[int], kept: Container[int] = ()) -> dict[int, _Piece]:
        """Reads them into one buffer, the short ones last. Those to be `kept` are copied out, so that it can go."""
        numbers = sorted(wanted, key=lambda number: (-self._lengths[number], number))
        if not numbers:
            return {}
        lengths = [self._lengths[number] for number in numbers]
        places = zip(numbers, accumulate(lengths, initial=0), strict=False)
        pending = reader_for(self.device).start_ranges([each for pair in places for each in self._ranges(*pair)])

        def receive() -> None:
            buffer = pending.result().buffer
            parts = buffer.split_with_sizes(lengths)
            for number, data, found in zip(numbers, parts, _hashes(buffer, parts), strict=True):
                if number in self._hashes and not torch.equal(self._hashes[number], found):
                    raise TransientError(f"{next(self._ranges(number)).file} changed while it was read.")
                self._hashes[number] = found
                pieces[number].content = data.clone() if number in kept else data

        pieces = {number: _Piece(receive) for number in numbers}
        return pieces

    def _ranges(self, number: int, place: int = 0) -> Iterator[ByteRange]:
        """The reads that put a piece at `place`."""
        address, left = number * digests.PIECE_BYTES, self._lengths[number]
        while left:
            run = self._runs[bisect.bisect(self._runs, address, key=attrgetter("place")) - 1]
            length = min(left, run.place + run.length - address)
            yield ByteRange(run.file, run.offset + address - run.place, length, place)
            address, place, left = address + length, place + length, left - length

    def _joined(self, spans: Iterable[AddressRange], pieces: Mapping[int, _Piece]) -> torch.Tensor:
        """The spans in one buffer, each padded as `arrange` has it."""
        padding = torch.zeros(ALIGNMENT, dtype=torch.uint8, device=self.device)
        parts = [padding[:0]]
        for address, length in spans:
            for number, start, stop in _slices(address, length):
                data = pieces[number].on_device()
                parts.append(data if stop - start == self._lengths[number] else data[start:stop])
            parts.append(padding[: -length % ALIGNMENT])
        return torch.cat(parts)


def _hashes(buffer: torch.Tensor, pieces: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A GPU hashes the whole pieces, with which the buffer begins. The host hashes any others."""
    found, size = list[torch.Tensor](), digests.PIECE_BYTES
    if can_use_triton(buffer.device) and (whole := sum(piece.numel() == size for piece in pieces)):
        from layerproof.store import triton_blake3  # a CPU build of torch may have no Triton

        found += triton_blake3.hashes(buffer[: whole * size].view(whole, size)).unbind()
    on_host = [blake3(piece.cpu().numpy().data, max_threads=blake3.AUTO).digest() for piece in pieces[len(found) :]]
    return found + [buffer.new_tensor(list(each)) for each in on_host]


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
