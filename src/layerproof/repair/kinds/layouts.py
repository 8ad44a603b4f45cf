"""Weights whose bytes are all there, in the wrong order or under the wrong name. Each is tried against the source."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from layerproof.formats.decoding import packed
from layerproof.formats.matrices import cut, whole
from layerproof.formats.nvfp4.codec import decode
from layerproof.formats.nvfp4.format import TILE_COLUMNS, TILE_ROWS
from layerproof.formats.nvfp4.swizzle import unswizzle
from layerproof.formats.weight import Weight
from layerproof.io.tensors import StoredTensor
from layerproof.models.names import role_of
from layerproof.repair.content import Content
from layerproof.repair.context import RepairContext
from layerproof.repair.draft import Draft
from layerproof.repair.edits import Edits
from layerproof.repair.encoding import values_of
from layerproof.repair.kind import Left, Mend, Steps, mends, one_by_one

SIGNATURE_ROWS = 4  # enough to tell a layer's experts apart
ALIKE = 0.5  # a cosine: a matrix has 0.99 with its source, or 0.7 under AWQ's factors, and 0 with any other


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


def mapped(draft: Draft, tensor: StoredTensor, change: Callable[[torch.Tensor], torch.Tensor]) -> Content:
    rows, width = tensor.shape[0], tensor.length // tensor.shape[0]

    def make(start: int, stop: int) -> torch.Tensor:
        part = tensor.rows(start, stop)
        return change(draft.load([part]).raw(part).view(-1, width))

    return Content.lazy(tensor.length, (rows, width), make)


@mends("weights-exchanged", needs_measurements=True)
def exchanged(context: RepairContext, names: list[str]) -> Steps:
    """Each takes the tensors of the one that holds its values, the input scale among them."""
    alike: dict[object, list[Weight]] = defaultdict(list)
    for matrix in (context.matrices[name] for name in names if name in context.matrices):
        alike[role_of(matrix.name)[:2], tuple((each.dtype, each.shape) for each in matrix.tensors)].append(matrix)
    for group in alike.values():
        for matrix, holder in _holders(context, group):
            if holder is None:
                yield Left("No other weight holds its values.", [matrix.name])
                continue
            contents = map(context.draft.content_of, holder.tensors)
            edits = Edits(tensors=dict(zip(matrix.tensors, contents, strict=True)))
            yield Mend("Took back its tensors from the weight that held them.", [matrix.name], edits)


def _holders(context: RepairContext, group: list[Weight]) -> Iterator[tuple[Weight, Weight | None]]:
    def signatures(of_source: bool) -> torch.Tensor:
        rows = (context.source_rows(matrix.name) if of_source else (whole(matrix),) for matrix in group)
        stacked = torch.stack([values_of(context.draft, each, 0, SIGNATURE_ROWS).flatten().clone() for each in rows])
        return torch.nn.functional.normalize(stacked)

    likeness, places = (signatures(True) @ signatures(False).T).max(1)
    for matrix, cosine, place in zip(group, likeness.tolist(), places.tolist(), strict=True):
        yield matrix, group[place] if cosine > ALIKE and group[place] is not matrix else None
