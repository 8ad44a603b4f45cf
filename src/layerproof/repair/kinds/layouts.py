"""Weights whose bytes are all there, in the wrong order or under the wrong name. Each is tried against the source."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from layerproof.formats.decoding import packed
from layerproof.formats.matrices import Rows, cut, whole
from layerproof.formats.nvfp4.codec import Packed, decode
from layerproof.formats.nvfp4.format import BLOCK, TILE_COLUMNS, TILE_ROWS
from layerproof.formats.nvfp4.swizzle import unswizzle
from layerproof.formats.weight import Format, Weight
from layerproof.io.tensors import StoredTensor
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.content import Content
from layerproof.repair.copy.draft import Draft
from layerproof.repair.copy.edits import Edits, new_tensor
from layerproof.repair.protocol import Mend, Steps, mends, one_by_one
from layerproof.repair.values import values_of

SIGNATURE_ROWS, SIGNATURE_COLUMNS = 8, 128  # enough to tell a model's experts apart, in 2 kB for each
COMPARED_AT_ONCE = 256  # signatures, each with all the others
ALIKE = 0.5  # a cosine: a matrix has 0.99 with its source, or 0.7 under AWQ's factors, and 0 with any other

Order = Callable[[torch.Tensor], torch.Tensor]  # puts stored bytes in the order that loaders expect


def swapped(codes: torch.Tensor) -> torch.Tensor:
    return codes >> 4 | codes << 4


@mends("nibbles-swapped", "scales-swizzled", needs_measurements=True)
def order_of_bytes(context: RepairContext, names: list[str]) -> Steps:
    draft, with_nibbles = context.draft, set(context.named_by("nibbles-swapped"))

    def reordered(name: str) -> Mend | None:
        matrix = context.matrices[name]
        assert matrix.data and matrix.scales
        tensors, done = {}, []
        if name in with_nibbles:
            tensors[matrix.data] = mapped(draft, matrix.data, swapped)
            done.append("nibbles")
        if _can_be_unswizzled(matrix) and (name not in with_nibbles or _is_swizzled_too(context, matrix)):
            tensors[matrix.scales] = mapped(draft, matrix.scales, unswizzle)
            done.append("block scales")
        return Mend(f"Put the {' and the '.join(done)} in order.", [name], Edits(tensors=tensors)) if done else None

    return one_by_one(filter(context.matrices.__contains__, names), reordered)


def _can_be_unswizzled(matrix: Weight) -> bool:
    assert matrix.scales is not None
    rows, columns = matrix.scales.shape
    return not (matrix.swizzled or matrix.transposed or rows % TILE_ROWS or columns % TILE_COLUMNS)


def _is_swizzled_too(context: RepairContext, matrix: Weight) -> bool:
    [sample] = cut((whole(matrix),), 0, TILE_ROWS)
    stored = packed(sample.weight, context.draft.load(sample.weight.tensors))
    theirs = values_of(context.draft, context.source_rows(matrix.name), 0, TILE_ROWS).flatten()

    def likeness(scales: torch.Tensor) -> float:
        ours = decode(replace(stored, codes=swapped(stored.codes), scales=scales))
        return float(torch.cosine_similarity(ours.flatten(), theirs, dim=0))

    return likeness(unswizzle(stored.scales)) > likeness(stored.scales)


def mapped(draft: Draft, tensor: StoredTensor, order: Order) -> Content:
    rows, width = tensor.shape[0], tensor.length // tensor.shape[0]

    def make(start: int, stop: int) -> torch.Tensor:
        part = tensor.rows(start, stop)
        return order(draft.load([part]).raw(part).view(-1, width))

    return Content.lazy(tensor.length, (rows, width), make)


@mends("sibling-mismatch", needs_measurements=True)
def padded_scales(context: RepairContext, names: list[str]) -> Steps:
    """Swizzling pads block scales to whole tiles, so that they no longer fit a matrix of any other size."""
    draft, weights = context.draft, context.checkpoint.weights
    tiled = {name: scales for name in names if name in weights and (scales := _as_whole_tiles(weights[name]))}
    source_rows = context.rows_for({name: weights[name].shape for name in tiled})

    def cropped(name: str) -> Mend | None:
        matrix, (rows, columns) = weights[name], weights[name].shape
        assert matrix.data and matrix.scales

        def scales(order: Order, start: int, stop: int) -> torch.Tensor:
            tiles = tiled[name].rows(start, _rounded_up(stop, TILE_ROWS))
            return order(draft.load([tiles])[tiles])[: stop - start, : columns // BLOCK]

        first = matrix.data.rows(0, TILE_ROWS)
        codes = draft.load([first]).raw(first).view(first.shape)
        theirs = _signature(values_of(draft, source_rows[name], 0, TILE_ROWS))

        def likeness(order: Order) -> float:
            return float(_signature(decode(Packed(codes, scales(order, 0, len(codes)), 1.0))) @ theirs)

        orders: list[Order] = [unswizzle, torch.clone]  # or they were only padded
        order = max(orders, key=likeness)
        if not likeness(order) > ALIKE:
            return None
        new = new_tensor(matrix.scales.name, "F8_E4M3", (rows, columns // BLOCK))
        content = Content.lazy(new.length, new.shape, partial(scales, order))
        edits = Edits(tensors={new: content}, dropped={matrix.scales})
        return Mend("Put the block scales in the order and shape that loaders expect.", [name], edits)

    return one_by_one(source_rows, cropped)


def _as_whole_tiles(weight: Weight) -> StoredTensor | None:
    """The block scales that do not fit a matrix, if they have just the bytes of its tiles."""
    scales = weight.scales
    if not (weight.format is Format.NVFP4 and weight.defect and scales and len(weight.shape) == 2):
        return None
    shape = _rounded_up(weight.shape[0], TILE_ROWS), _rounded_up(weight.shape[1] // BLOCK, TILE_COLUMNS)
    fits = weight.defect == weight.scales_misfit and weight.shape[1] % BLOCK == 0 and scales.length == math.prod(shape)
    return scales._replace(dtype="F8_E4M3", shape=shape) if fits and scales.length else None


def _rounded_up(size: int, step: int) -> int:
    return size + -size % step


@mends("weights-exchanged", "source-deviation", needs_measurements=True)
def exchanged(context: RepairContext, names: list[str]) -> Steps:
    """Each takes the tensors of the one that holds its values, the input scale among them.

    `projections` names an exchange only within a layer, and only where nothing else is wrong with the weight.
    """
    alike: dict[object, list[Weight]] = defaultdict(list)
    for matrix in (context.matrices[name] for name in names if name in context.matrices):
        alike[tuple((each.dtype, each.shape) for each in matrix.tensors)].append(matrix)
    for group in (group for group in alike.values() if len(group) > 1):
        for matrix, holder in _holders(context, group):
            contents = map(context.draft.content_of, holder.tensors)
            edits = Edits(tensors=dict(zip(matrix.tensors, contents, strict=True)))
            yield Mend(
                "Took back its tensors, any input scale too, from the weight that held them.", [matrix.name], edits
            )


def _holders(context: RepairContext, group: list[Weight]) -> Iterator[tuple[Weight, Weight]]:
    """Each matrix whose source is most like another of the group, which is in turn most like that source."""

    def signatures(rows_of: Callable[[Weight], tuple[Rows, ...]]) -> torch.Tensor:
        first_rows = (values_of(context.draft, rows_of(matrix), 0, SIGNATURE_ROWS) for matrix in group)
        return torch.stack([_signature(rows[:, :SIGNATURE_COLUMNS]) for rows in first_rows])

    ours, theirs = signatures(lambda each: (whole(each),)), signatures(lambda each: context.source_rows(each.name))
    holders, owners = _most_alike(theirs, ours), _most_alike(ours, theirs)
    for owner, holder in enumerate(holders):
        if holder != owner and owners[holder] == owner and ours[holder] @ theirs[owner] > ALIKE:
            yield group[owner], group[holder]


def _most_alike(signatures: torch.Tensor, among: torch.Tensor) -> list[int]:
    return torch.cat([(some @ among.T).argmax(1) for some in signatures.split(COMPARED_AT_ONCE)]).tolist()


def _signature(rows: torch.Tensor) -> torch.Tensor:
    """A unit vector of the sums of neighbours, which are the same whichever way round the nibbles are."""
    sums = F.pad(rows, (0, rows.shape[1] % 2)).unflatten(1, (-1, 2)).sum(-1)
    return F.normalize(sums.flatten(), dim=0).nan_to_num(0)
