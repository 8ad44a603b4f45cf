"""Small float tensors, read without torch. Writers keep them side by side, so a few reads fetch thousands."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from operator import attrgetter

import numpy as np

from layerproof.io.tensors import StoredTensor

ReadBytes = Callable[[str, int, int], bytes]

MAX_GAP = 16 * 2**10  # reading through a gap of this size costs less than asking again
_NUMPY_TYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}


def read_scalars(read: ReadBytes, tensors: Iterable[StoredTensor]) -> dict[StoredTensor, list[float]]:
    """The flattened values of F16, BF16, F32 or F64 tensors. `read` is a `Files.read`."""
    values = {}
    for run in _runs(tensors):
        start = run[0].offset
        data = read(run[0].file, start, max(tensor.offset + tensor.length for tensor in run) - start)
        for tensor in run:
            values[tensor] = floats(data[tensor.offset - start : tensor.offset - start + tensor.length], tensor.dtype)
    return values


def _runs(tensors: Iterable[StoredTensor]) -> Iterator[list[StoredTensor]]:
    ordered = sorted(set(tensors), key=attrgetter("file", "offset"))
    for _, in_file in groupby(ordered, key=attrgetter("file")):
        run: list[StoredTensor] = []
        for tensor in in_file:
            if run and tensor.offset - run[-1].offset - run[-1].length > MAX_GAP:
                yield run
                run = []
            run.append(tensor)
        yield run


def floats(data: bytes | memoryview, dtype: str) -> list[float]:
    values: list[float]
    if dtype == "BF16":
        values = (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4").tolist()
    else:
        values = np.frombuffer(data, _NUMPY_TYPES[dtype]).tolist()
    return values
