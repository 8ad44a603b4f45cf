"""A few rows of a matrix, read beside the source's: enough to tell a recipe or a mistake by."""

from typing import NamedTuple

import torch

from layerproof.formats import mxfp4
from layerproof.formats.decoding import dense, packed
from layerproof.formats.matrices import cut, whole
from layerproof.formats.nvfp4.format import BLOCK, MAX_CODE, TILE_ROWS
from layerproof.formats.weight import Format
from layerproof.io.reader import Reader
from layerproof.stages.projections.job import Matrix
from layerproof.stages.projections.measure.compare import source_values

SAMPLE_ROWS = TILE_ROWS  # one row of swizzled tiles


class Sample(NamedTuple):
    """Some rows of a matrix, beside the source's."""

    matrix: Matrix
    ours: torch.Tensor
    theirs: torch.Tensor
    units: torch.Tensor | None  # what the code 1 is worth in each place; None unless the codes have 4 bits

    def offsets(self) -> torch.Tensor:
        """How far each code lies from the source's value, in steps between codes. NaN where the block's scale is zero.

        A value that its block's scale clips counts as the largest code.
        """
        assert self.units is not None
        wanted = (self.theirs / self.units).clamp_(-MAX_CODE, MAX_CODE)
        steps = wanted.abs().clamp_(min=1).log2_().floor_().exp2_().div_(2)  # E2M1 has two codes to an octave
        return (self.ours / self.units).sub_(wanted).div_(steps)


def read_sample(matrix: Matrix, reader: Reader, start: int = 0, stop: int = SAMPLE_ROWS) -> Sample:
    [rows], source = cut((whole(matrix.weight),), start, stop), cut(matrix.source, start, stop)
    loaded = reader.read(tensor for part in (rows, *source) for tensor in part.weight.tensors)
    ours, theirs, units = _alone(dense(rows.weight, loaded)[rows.as_slice]), _alone(source_values(source, loaded)), None
    if matrix.weight.format is Format.NVFP4:
        stored = packed(rows.weight, loaded)
        scales = stored.scales.float() * stored.global_scale
        if rows.weight.shuffle is not None:
            scales = scales.unflatten(0, (-1, *rows.weight.shuffle)).transpose(1, 2).flatten(0, 2)
        units = scales[rows.as_slice].repeat_interleave(BLOCK, 1)
    elif matrix.weight.format is Format.MXFP4:  # the power of two that puts a block's largest value at 4 or 6
        largest = ours.abs().unflatten(1, (-1, mxfp4.BLOCK)).amax(-1)
        units = (largest / 4).log2().floor().exp2().repeat_interleave(mxfp4.BLOCK, 1)
    return Sample(matrix, ours, theirs, units)


def _alone(rows: torch.Tensor) -> torch.Tensor:
    """So as not to keep the whole of a matrix whose rows cannot be read apart."""
    return rows.clone() if rows.untyped_storage().nbytes() > rows.nbytes else rows
