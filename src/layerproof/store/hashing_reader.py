"""A reader that hashes what it reads, so that a measurement and its digest are of the very same bytes.

A digest is made of the hashes of fixed pieces, so whole pieces are read, and the tensors asked for are gathered from
them on the device. A caller that goes through the tensors roughly in order has each piece read once.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from blake3 import blake3

from layerproof.core.errors import TransientError
from layerproof.io.ranges import ByteRange
from layerproof.io.reader import ALIGNMENT, Loaded, Pending, Reader, arrange, reader_for
from layerproof.io.ring import can_use_triton
from layerproof.io.scalars import floats
from layerproof.io.tensors import StoredTensor
from layerproof.store import digests
from layerproof.store.layout import Layout

UNASKED_AT_ONCE = 64  # pieces that nobody asked for, which are read only to be hashed


class _Slice(NamedTuple):
    piece: int
    start: int
    stop: int


@dataclass(frozen=True)
class _Piece:
    """One of the pieces that were read together."""

    arrived: Callable[[], torch.Tensor]  # waits for them all
    start: int
    stop: int

    @functools.cached_property
    def on_device(self) -> torch.Tensor:
        return self.arrived()[self.start : self.stop]

    @functools.cached_property
    def on_host(self) -> bytes:
        return self.on_device.cpu().numpy().tobytes()


@dataclass(frozen=True)
class _PendingGather(Pending):
    gather: Callable[[], Loaded]

    def result(self) -> Loaded:
        return self.gather()


class HashingReader(Reader):
    """Serves the tensors of `layouts`, whole or by rows, to one thread."""

    def __init__(self, device: torch.device, layouts: Sequence[Layout]) -> None:
        super().__init__(device)
        self._pieces: list[list[ByteRange]] = []  # those of all the layouts, end to end
        self._layouts: list[tuple[Layout, range]] = []  # each with the numbers of its pieces
        self._shifts: dict[tuple[str, str], int] = {}  # by file and name: from an offset in the file to an address
        for layout in layouts:
            first = len(self._pieces)
            self._pieces += digests.pieces_of(layout)
            self._layouts.append((layout, range(first, len(self._pieces))))
            for tensor, place in layout.places():
                self._shifts[tensor.file, tensor.name] = first * digests.PIECE_BYTES + place - tensor.offset
        self._hashes: dict[int, bytes] = {}
        self._left_over: dict[int, _Piece] = {}  # pieces of which the last read took only a part

    def start(self, tensors: Iterable[StoredTensor]) -> Pending:
        addresses = {tensor: self._shifts[tensor.file, tensor.name] + tensor.offset for tensor in tensors}
        places, scalars, _ = arrange(sorted(addresses, key=addresses.__getitem__))
        taken: Counter[int] = Counter()
        for tensor, address in addresses.items():
            for number, start, stop in _slices(address, tensor.length):
                taken[number] += stop - start
        in_part = {number for number in taken if taken[number] < self._length(number)}
        # Read apart, so that what is left over does not keep a large buffer alive.
        new = taken.keys() - self._left_over.keys()
        pieces = self._left_over | self._start(new & in_part) | self._start(new - in_part)
        self._left_over = {number: pieces[number] for number in in_part}

        def gather() -> Loaded:
            values = {}
            for scalar in scalars:  # a layout aligns each, so none lies across two pieces
                [(number, start, stop)] = _slices(addresses[scalar], scalar.length)
                values[scalar] = floats(pieces[number].on_host[start:stop], scalar.dtype)
            return Loaded(self._joined(places, addresses, pieces), places, values)

        return _PendingGather(Loaded(torch.empty(0), places, {}), [], gather)

    def digests(self) -> list[str]:
        """Of each layout. What was never asked for is read now."""
        unasked = [number for number in range(len(self._pieces)) if number not in self._hashes]
        for first in range(0, len(unasked), UNASKED_AT_ONCE):
            self._start(unasked[first : first + UNASKED_AT_ONCE])[unasked[first]].arrived()
        return [digests.digest_from(layout, map(self._hashes.__getitem__, own)) for layout, own in self._layouts]

    def _length(self, number: int) -> int:
        last = self._pieces[number][-1]
        return last.place + last.length

    def _start(self, wanted: Iterable[int]) -> dict[int, _Piece]:
        numbers = sorted(wanted, key=lambda number: (-self._length(number), number))  # the short ones come last
        if not numbers:
            return {}
        bounds = list(pairwise(accumulate(map(self._length, numbers), initial=0)))
        ranges = [
            ByteRange(file, offset, length, start + place)
            for number, (start, _) in zip(numbers, bounds, strict=True)
            for file, offset, length, place in self._pieces[number]
        ]
        pending = reader_for(self.device).start_ranges(ranges)

        @functools.cache
        def arrived() -> torch.Tensor:
            buffer = pending.result().buffer
            for number, found in zip(numbers, _hashes(buffer, bounds), strict=True):
                if self._hashes.setdefault(number, found) != found:
                    raise TransientError(f"{self._pieces[number][0].file} changed while it was read.")
            return buffer

        return {number: _Piece(arrived, *bound) for number, bound in zip(numbers, bounds, strict=True)}

    def _joined(
        self, places: Iterable[StoredTensor], addresses: Mapping[StoredTensor, int], pieces: Mapping[int, _Piece]
    ) -> torch.Tensor:
        """The tensors in one buffer, each padded as `arrange` has it."""
        runs: list[tuple[int, int]] = []  # addresses and lengths
        for tensor in places:
            if runs and sum(runs[-1]) == addresses[tensor] and runs[-1][1] % ALIGNMENT == 0:
                runs[-1] = runs[-1][0], runs[-1][1] + tensor.length
            else:
                runs.append((addresses[tensor], tensor.length))
        padding = torch.zeros(ALIGNMENT, dtype=torch.uint8, device=self.device)
        parts = [padding[:0]]
        for address, length in runs:
            parts += (pieces[number].on_device[start:stop] for number, start, stop in _slices(address, length))
            parts.append(padding[: -length % ALIGNMENT])
        return torch.cat(parts)


def _hashes(buffer: torch.Tensor, bounds: Sequence[tuple[int, int]]) -> list[bytes]:
    """Of the pieces that lie end to end in the buffer. A GPU hashes the whole ones, and the host the short ones."""
    found, size = [], digests.PIECE_BYTES
    if can_use_triton(buffer.device) and (whole := sum(stop - start == size for start, stop in bounds)):
        from layerproof.store import triton_blake3  # a CPU build of torch may have no Triton

        found = triton_blake3.hashes(buffer[: whole * size].view(whole, size))
    rest = (buffer[start:stop].cpu().numpy().data for start, stop in bounds[len(found) :])
    return found + [blake3(data, max_threads=blake3.AUTO).digest() for data in rest]


def _slices(address: int, length: int) -> Iterator[_Slice]:
    while length:
        number, start = divmod(address, digests.PIECE_BYTES)
        size = min(length, digests.PIECE_BYTES - start)
        yield _Slice(number, start, start + size)
        address, length = address + size, length - size
