"""Bytes that are yet to be written: runs of existing files, a few bytes in memory, and rows that are made on demand."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch

from layerproof.formats.nvfp4.format import TILE_ROWS
from layerproof.io.ranges import OpenFiles

CHUNK_BYTES = 8 * 2**20
BATCH_ELEMENTS = 2**22  # made at once: quantising holds several fp32 copies of them, of 16 MiB each


def batch_rows(columns: int) -> int:
    """Whole tiles, so that swizzled scales and FP8's can be made a batch at a time."""
    return max(1, BATCH_ELEMENTS // (columns * TILE_ROWS)) * TILE_ROWS


@dataclass(frozen=True, eq=False)
class LazyRows:
    """A matrix whose rows are made when they are read. `make(start, stop)` is given the start of a tile."""

    rows: int
    row_bytes: int
    batch: int
    make: Callable[[int, int], torch.Tensor]

    def chunks(self, offset: int, length: int) -> Iterator[bytes]:
        first = offset // self.row_bytes // TILE_ROWS * TILE_ROWS
        last = min(self.rows, -(-(offset + length) // (self.row_bytes * TILE_ROWS)) * TILE_ROWS)
        for start in range(first, last, self.batch):
            stop, skipped = min(start + self.batch, last), offset - start * self.row_bytes
            made = as_bytes(self.make(start, stop))
            assert len(made) == (stop - start) * self.row_bytes
            yield made[max(skipped, 0) : skipped + length]


class Segment(NamedTuple):
    origin: str | bytes | LazyRows  # a string is a file's path
    offset: int
    length: int

    def chunks(self) -> Iterator[bytes]:
        origin, offset, length = self
        if isinstance(origin, LazyRows):
            yield from origin.chunks(offset, length)
        elif isinstance(origin, bytes):
            yield origin[offset : offset + length]
        else:
            files = OpenFiles()
            for start in range(offset, offset + length, CHUNK_BYTES):
                yield files.read(origin, start, min(CHUNK_BYTES, offset + length - start))


class Content:
    """Segments, end to end."""

    def __init__(self, segments: Iterable[Segment] = ()) -> None:
        self.segments: list[Segment] = []
        for segment in (segment for segment in segments if segment.length):
            last = self.segments[-1] if self.segments else None
            if last and last.origin == segment.origin and last.offset + last.length == segment.offset:
                self.segments[-1] = last._replace(length=last.length + segment.length)
            else:
                self.segments.append(segment)
        *self._starts, self.length = accumulate((segment.length for segment in self.segments), initial=0)

    @classmethod
    def of(cls, data: bytes | torch.Tensor) -> "Content":
        data = data if isinstance(data, bytes) else as_bytes(data)
        return cls([Segment(data, 0, len(data))])

    @classmethod
    def lazy(cls, length: int, shape: tuple[int, ...], make: Callable[[int, int], torch.Tensor]) -> "Content":
        """`shape` is that of the values from which the rows are made."""
        rows, columns = shape
        return cls([Segment(LazyRows(rows, length // rows, batch_rows(columns), make), 0, length)])

    @classmethod
    def joined(cls, parts: Iterable["Content"]) -> "Content":
        return cls(segment for part in parts for segment in part.segments)

    def cut(self, offset: int, length: int) -> "Content":
        segments = []
        for number in range(max(bisect_right(self._starts, offset) - 1, 0), len(self.segments)):
            segment, start = self.segments[number], self._starts[number]
            if start >= offset + length:
                break
            skipped = max(offset - start, 0)
            kept = max(min(segment.length, offset + length - start) - skipped, 0)
            segments.append(Segment(segment.origin, segment.offset + skipped, kept))
        return Content(segments)

    def overwritten(self, parts: Iterable[tuple[int, "Content"]]) -> "Content":
        """With each part in place of as many bytes at its offset."""
        pieces, end = [], 0
        for offset, part in sorted(parts, key=lambda placed: placed[0]):
            assert end <= offset <= self.length - part.length
            pieces += [self.cut(end, offset - end), part]
            end = offset + part.length
        return Content.joined([*pieces, self.cut(end, self.length - end)])

    def read(self) -> bytes:
        return b"".join(chunk for segment in self.segments for chunk in segment.chunks())

    def equals(self, other: "Content") -> bool:
        starts = range(0, self.length, CHUNK_BYTES)
        return self.length == other.length and all(
            self.cut(start, CHUNK_BYTES).read() == other.cut(start, CHUNK_BYTES).read() for start in starts
        )


def as_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()
