"""Cuts a layer into row batches, groups them into reads of bounded size, and prefetches those to the device."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from layerproof.formats.matrices import Rows, cut, whole
from layerproof.formats.nvfp4.format import TILE_ROWS
from layerproof.formats.weight import Weight
from layerproof.io.reader import Loaded, Pending, Reader
from layerproof.io.tensors import StoredTensor
from layerproof.stages.projections.job import Matrix

# These three bound the memory, whatever the size of a layer or a matrix.
BATCH_ELEMENTS = 2**25  # decoded at once: 128 MiB in fp32
GROUP_BYTES = 384 * 2**20
GROUPS_AHEAD = 2


class RowBatch(NamedTuple):
    """A matrix, or consecutive rows of a large one."""

    matrix_index: int
    first_row: int
    weight: Weight
    source: tuple[Rows, ...]

    @property
    def tensors(self) -> list[StoredTensor]:
        return [*self.weight.tensors, *(tensor for rows in self.source for tensor in rows.weight.tensors)]


class ReadGroup(NamedTuple):
    batches: list[RowBatch]
    tensors: set[StoredTensor]


def row_batches(matrices: list[Matrix], order: Iterable[int] | None = None) -> Iterator[RowBatch]:
    for index in range(len(matrices)) if order is None else order:
        weight, source = matrices[index].weight, matrices[index].source
        rows, columns = weight.shape
        height = max(1, BATCH_ELEMENTS // columns)
        if height > TILE_ROWS:
            height -= height % TILE_ROWS  # keeps to shapes that kernels and FP8 tiles like
        if weight.transposed or rows <= height:
            yield RowBatch(index, 0, weight, tuple([_least_to_read(part) for part in source]))
            continue
        start = 0
        while start < rows:
            [part] = cut((whole(weight),), start, start + height)  # grows to a whole number of FP8 tiles
            stop = start + part.weight.shape[0]
            yield RowBatch(index, start, part.weight, cut(source, start, stop))
            start = stop


def _least_to_read(rows: Rows) -> Rows:
    """Matrices whose rows alternate in the source ask for the same tensors, which are then read once."""
    return rows.narrowed() if rows.keep.step == 1 else rows


def read_groups(batches: Iterable[RowBatch], early: Iterable[StoredTensor] = ()) -> Iterator[ReadGroup]:
    """`early` come with the first group. Batches that need the same tensors of the source stay together."""
    group, size = ReadGroup([], set(early)), 0
    for batch in batches:
        ours, theirs = batch.weight.tensors, [tensor for rows in batch.source for tensor in rows.weight.tensors]
        is_there = bool(theirs) and group.tensors.issuperset(theirs)
        length = sum([tensor.length for tensor in (ours if is_there else ours + theirs)])
        if group.batches and size + length > GROUP_BYTES and not is_there:
            yield group
            group, size = ReadGroup([], set()), 0
        group.batches.append(batch)
        group.tensors.update(ours, theirs)
        size += length
    if group.batches:
        yield group


def prefetch(groups: Iterable[ReadGroup], reader: Reader) -> Iterator[tuple[list[RowBatch], Loaded]]:
    queue: deque[tuple[list[RowBatch], Pending]] = deque()

    def oldest() -> tuple[list[RowBatch], Loaded]:
        batches, pending = queue.popleft()
        return batches, pending.result()

    for batches, tensors in groups:
        queue.append((batches, reader.start(tensors)))
        if len(queue) > GROUPS_AHEAD:
            yield oldest()
    while queue:
        yield oldest()
