"""Every weight seen as a matrix, and any run of its rows read without the rest."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from layerproof.formats.weight import Format, Weight


class Rows(NamedTuple):
    """Some rows of a matrix: decode `weight`, then take `keep` of it."""

    weight: Weight
    keep: range

    @property
    def as_slice(self) -> slice:
        return slice(self.keep.start, self.keep.stop, self.keep.step)

    def narrowed(self) -> "Rows":
        """The same rows, from the fewest stored bytes that can be decoded by themselves."""
        weight, keep = self
        assert weight.data is not None
        if weight.transposed or weight.row_tiles or len(keep) == weight.shape[0]:
            return self
        height, scales = weight.format.spec.rows_per_scale(weight), weight.scales
        run = math.lcm(height, math.prod(weight.shuffle or ()))  # rows that cannot be decoded apart
        start, stop = keep[0] // run * run, (keep[-1] // run + 1) * run
        if weight.format is not Format.PLAIN and scales is not None and scales.numel > 1:
            scales = scales.rows(start // height, stop // height)
        lora_b = weight.lora_b and weight.lora_b.rows(start, stop)
        part = replace(weight, data=weight.data.rows(start, stop), scales=scales, lora_b=lora_b)
        return Rows(part, range(keep.start - start, keep.stop - start, keep.step))


def whole(matrix: Weight) -> Rows:
    return Rows(matrix, range(matrix.shape[0]))


def cut(parts: tuple[Rows, ...], start: int, stop: int) -> tuple[Rows, ...]:
    """Rows `start` to `stop` of the matrix that `parts` make when laid one under another."""
    found = []
    for weight, keep in parts:
        if wanted := keep[max(start, 0) : max(stop, 0)]:
            found.append(Rows(weight, wanted).narrowed())
        start, stop = start - len(keep), stop - len(keep)
    return tuple(found)


def matrices(weight: Weight) -> Iterator[Weight]:
    """A stack's experts one by one, a vector as one row, and a plain tensor of any other rank flattened to rows."""
    for part in weight.unstacked():
        if part.data is not None and len(part.shape) != 2:
            shape = (math.prod(part.shape[:-1]), part.shape[-1] if part.shape else 1)
            part = replace(part, data=part.data._replace(shape=shape))
        yield part
