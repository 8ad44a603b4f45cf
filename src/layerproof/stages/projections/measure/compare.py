"""Compares a matrix with its source: sums for each row, in plain torch."""

from typing import NamedTuple

import torch

from layerproof.formats.decoding import dense, global_multiplier
from layerproof.formats.matrices import Rows
from layerproof.formats.nvfp4.format import BLOCK, FULL_RANGE, MAX_SCALE, MIN_SCALE
from layerproof.formats.weight import Format, Weight
from layerproof.io.reader import Loaded
from layerproof.io.tensors import WIDE_FLOATS
from layerproof.stages.projections.job import LayerJob, Matrix, Rescaling
from layerproof.stages.projections.limits import WORST_BLOCK_DB

# Half a step of BF16, and of FP16's subnormals: what a cast may do to a plain value.
CAST_RELATIVE, CAST_ABSOLUTE = 2.0**-8, 2.0**-25
FIT_ROUNDS = 4  # alternating least squares is within 0.01 dB of its optimum after three
# An FP8 value or block scale under this share of the largest rounds to zero, and takes its weights with it.
UNDERFLOW = MIN_SCALE / 2 / MAX_SCALE
STRAY_SHARE = 10 ** (-WORST_BLOCK_DB / 10)  # of a block's energy: an error above it is not rounding's


class RowSums(NamedTuple):
    """The columns of `row_sums`' result."""

    signal: torch.Tensor
    energy: torch.Tensor  # ours
    dot: torch.Tensor
    error: torch.Tensor
    avoidable_error: torch.Tensor  # less what underflow explains
    mismatches: torch.Tensor
    gain: torch.Tensor


SUMS = len(RowSums._fields)


def source_values(source: tuple[Rows, ...], loaded: Loaded) -> torch.Tensor:
    parts = [dense(rows.weight, loaded, fast=True)[rows.as_slice] for rows in source]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def as_applied(
    matrix: Matrix, job: LayerJob, ours: torch.Tensor, theirs: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Both sides of a plain vector in the form in which they should agree. Any other matrix's as they are."""
    if columns := list(matrix.source_columns):  # any more of ours are padding, and stand for themselves
        return ours, torch.cat([theirs[:, columns], ours[:, len(columns) :]], dim=1)
    if matrix.is_norm and matrix.rescaling is Rescaling.ELEMENTS:
        return ours + job.offset_norms, theirs + job.offset_norms
    if matrix.is_norm and not job.plain_norms:  # llmcompressor holds a norm of 1 + w as that sum, and saves it less one
        for dtype in (torch.bfloat16, torch.float16):
            theirs = torch.where(ours == ((1 + theirs).to(dtype) - 1).float(), ours, theirs)
    return ours, theirs


def row_sums(
    weight: Weight, loaded: Loaded, ours: torch.Tensor, theirs: torch.Tensor, rescaling: Rescaling
) -> torch.Tensor:
    """[rows, SUMS]. `ours` are the values of `weight`, or a guess at what they should be."""
    return sums_and_strays(weight, loaded, ours, theirs, rescaling)[0]


def sums_and_strays(
    weight: Weight, loaded: Loaded, ours: torch.Tensor, theirs: torch.Tensor, rescaling: Rescaling
) -> tuple[torch.Tensor, torch.Tensor]:
    """Also marks the blocks, or in a plain tensor the elements, that rounding cannot explain."""
    if weight.pre_quant_scale is not None:
        theirs = theirs / loaded[weight.pre_quant_scale].float()
    factor, theirs = fitted(ours, theirs, rescaling)
    difference = ours - theirs
    signal, error = _block_energies(theirs), _block_energies(difference)  # [rows, blocks]
    if weight.format is Format.PLAIN:
        floor = ours.new_zeros(())
        strays = _beyond_a_cast(weight, difference, theirs)
    else:
        floor = BLOCK * (_largest_value(weight, loaded, theirs) * UNDERFLOW).square()
        strays = error > signal * STRAY_SHARE + floor
    dot = (ours * theirs).sum(-1)
    row_signal = signal.sum(-1)
    energy = torch.linalg.vector_norm(ours, dim=-1).square()
    avoidable = (error - floor).clamp(min=0).sum(-1)
    gain = factor * dot / row_signal
    return torch.stack([row_signal, energy, dot, error.sum(-1), avoidable, strays.sum(-1), gain], dim=-1), strays


def fitted(ours: torch.Tensor, theirs: torch.Tensor, rescaling: Rescaling) -> tuple[torch.Tensor | float, torch.Tensor]:
    """The source with the positive factors that bring it nearest to ours, and each row's typical factor."""
    if rescaling is Rescaling.NONE:
        return 1.0, theirs
    if rescaling is Rescaling.ELEMENTS:
        return _median(ours / theirs), ours
    products, squares = ours * theirs, theirs.square()
    rows, columns = ours.new_ones(len(ours)), ours.new_ones(ours.shape[1])
    for _ in range(FIT_ROUNDS if rescaling is Rescaling.BOTH else 1):
        if rescaling is not Rescaling.ROWS:
            columns = (rows @ products / (rows.square() @ squares)).nan_to_num(0).clamp(min=0)
        if rescaling is not Rescaling.COLUMNS:
            rows = products @ columns / (squares @ columns.square())
            rows = torch.where(rows > 0, rows, _median(rows.where(rows > 0, torch.nan)))  # never excuse a zeroed row
    nearest = theirs * rows[:, None] * columns
    return rows * _median(columns), torch.where(nearest.any(), nearest, theirs)


def _median(values: torch.Tensor) -> torch.Tensor:
    """Between the middle two, so that the median of reciprocals is the reciprocal of the median. 1 if all are NaN."""
    return values.flatten().nanquantile(0.5).nan_to_num(1.0)


def _block_energies(matrix: torch.Tensor) -> torch.Tensor:
    width = BLOCK if matrix.shape[1] % BLOCK == 0 else matrix.shape[1]
    return torch.linalg.vector_norm(matrix.unflatten(-1, (-1, width)), dim=-1).square_()


def _largest_value(weight: Weight, loaded: Loaded, theirs: torch.Tensor) -> torch.Tensor:
    """What the format's range was set for. In a fused group that may be more than this matrix holds."""
    if weight.format is Format.NVFP4:
        return theirs.new_full((), global_multiplier(weight, loaded)) * FULL_RANGE
    return theirs.abs().amax()


def _beyond_a_cast(weight: Weight, difference: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    if weight.data is not None and weight.data.dtype not in WIDE_FLOATS:
        return difference != 0
    return ~(difference.abs() <= theirs.abs().mul_(CAST_RELATIVE).add_(CAST_ABSOLUTE))
