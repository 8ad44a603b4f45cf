"""Tensors as ranges of bytes: cut into pieces for threads to share, and read by position. Torch is not needed."""

import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from layerproof.core.errors import TransientError
from layerproof.io.tensors import StoredTensor


class ByteRange(NamedTuple):
    file: str
    offset: int
    length: int
    place: int  # in the buffer that it is read into


def pieces(ranges: Iterable[ByteRange], size: int) -> list[list[ByteRange]]:
    """Splits ranges, ordered by place, into the reads that fill each `size` bytes of their buffer."""
    found: dict[int, list[ByteRange]] = {}
    for file, offset, length, place in ranges:
        while length:
            number, within = divmod(place, size)
            part = min(length, size - within)
            found.setdefault(number, []).append(ByteRange(file, offset, part, within))
            offset, length, place = offset + part, length - part, place + part
    return list(found.values())


def joined(places: Iterable[tuple[StoredTensor, int]]) -> list[ByteRange]:
    """Neighbours both in their file and in the buffer are one read. None is empty."""
    runs = [("", 0, 0, 0)]  # plain tuples, since one is made for each of thousands of tensors
    for tensor, place in places:
        file, offset, length, start = runs[-1]
        if (tensor.file, tensor.offset, place) == (file, offset + length, start + length):
            runs[-1] = file, offset, length + tensor.length, start
        else:
            runs.append((tensor.file, tensor.offset, tensor.length, place))
    return [run for run in map(ByteRange._make, runs) if run.length]


class OpenFiles:
    """Each file is opened once, for any number of threads, and closed when the last of them lets go of this."""

    def __init__(self, *, readahead: bool = True) -> None:
        self._readahead = readahead
        self._descriptors: dict[str, int] = {}

    def read(self, file: str, offset: int, length: int) -> bytes:
        return bytes(self.fill(memoryview(bytearray(length)), [ByteRange(file, offset, length, 0)]))

    def fill(self, buffer: memoryview, ranges: list[ByteRange]) -> memoryview:
        """Returns the buffer as far as it was filled."""
        place = 0
        for file, offset, length, place in ranges:
            with reading(file):
                while length:
                    count = os.preadv(self.descriptor(file), [buffer[place : place + length]], offset)
                    if count == 0:
                        raise cut_short(file)
                    offset, length, place = offset + count, length - count, place + count
        return buffer[:place]

    def descriptor(self, file: str) -> int:
        if file not in self._descriptors:
            with reading(file):
                self._descriptors[file] = descriptor = os.open(file, os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)
                if not self._readahead and hasattr(os, "posix_fadvise"):  # macOS has none
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return self._descriptors[file]


def cut_short(file: str) -> TransientError:
    return TransientError(f"{file} became shorter while it was read. Is it still being written?")


@contextmanager
def reading(file: str) -> Iterator[None]:
    """Keeps a failure to read the model apart from a failure to write under LAYERPROOF_HOME."""
    try:
        yield
    except OSError as error:
        raise TransientError(f"Cannot read {file}: {error.strerror}.") from error
