"""How far each 4-bit code lies from its source's value, in steps of the grid that the stored scales give."""

from typing import NamedTuple

import torch

from layerproof.formats.decoding import dense, packed
from layerproof.formats.matrices import cut, whole
from layerproof.formats.nvfp4.format import BLOCK, MAX_CODE
from layerproof.formats.weight import Format
from layerproof.io.reader import Reader
from layerproof.stages.projections.job import Matrix
from layerproof.stages.projections.measure.compare import source_values

# Half a step and a whole one, and what a quantiser that divides in BF16 adds to them.
NEAREST_WITHIN, ADJACENT_WITHIN = 0.53, 1.03
MXFP4_BLOCK = 32

# Shares of codes that are not the nearest. GPTQ moves 20% to 45%, and rounding in one direction half of them.
MOVED, MOST_MOVED_BY_TUNING = 0.02, 0.3
NOT_ADJACENT = 0.002  # tuned rounding only chooses between a value's two neighbours
MAX_KURTOSIS = 12  # of the moves. GPTQ's is 3 to 6; one code in fifty replaced at random gives over 50.
MAX_EXACT_COLUMNS = 1 / 16  # more is damage that spared a part of each row
BY_CHANCE = 0.05


class Sample(NamedTuple):
    """Some rows of a matrix, beside the source's."""

    matrix: Matrix
    ours: torch.Tensor
    theirs: torch.Tensor
    units: torch.Tensor | None  # what the code 1 is worth in each place; None unless the codes have 4 bits

    def offsets(self) -> torch.Tensor:
        """A value that its block's scale clips counts as the largest code. NaN where that scale is zero."""
        assert self.units is not None
        wanted = (self.theirs / self.units).clamp(-MAX_CODE, MAX_CODE)
        steps = wanted.abs().clamp(min=1).log2().floor().exp2() / 2  # E2M1 has two codes to an octave
        return (self.ours / self.units - wanted) / steps


class Moves(NamedTuple):
    """How a sample's codes differ from the nearest ones."""

    share: float
    are_adjacent: bool
    are_gradual: bool  # many small moves, where damage makes a few large ones
    spare_a_column: bool  # GPTQ has no error to pass on to the column that it starts with


def read_sample(matrix: Matrix, reader: Reader, start: int, stop: int) -> Sample:
    [rows], source = cut((whole(matrix.weight),), start, stop), cut(matrix.source, start, stop)
    loaded = reader.read(tensor for part in (rows, *source) for tensor in part.weight.tensors)
    # Copied, so as not to keep the whole of a matrix whose rows cannot be read apart.
    ours, theirs, units = dense(rows.weight, loaded)[rows.as_slice].clone(), source_values(source, loaded).clone(), None
    if matrix.weight.format is Format.NVFP4:
        stored = packed(rows.weight, loaded)
        scales = stored.scales.float() * stored.global_scale
        if rows.weight.shuffle is not None:
            scales = scales.unflatten(0, (-1, *rows.weight.shuffle)).transpose(1, 2).flatten(0, 2)
        units = scales[rows.as_slice].repeat_interleave(BLOCK, 1)
    elif matrix.weight.format is Format.MXFP4:  # the power of two that puts a block's largest value at 4 or 6
        largest = ours.abs().unflatten(1, (-1, MXFP4_BLOCK)).amax(-1)
        units = (largest / 4).log2().floor().exp2().repeat_interleave(MXFP4_BLOCK, 1)
    return Sample(matrix, ours, theirs, units)


def moves_of(sample: Sample) -> Moves:
    assert sample.units is not None
    offsets = sample.offsets().nan_to_num(0)
    is_moved = offsets.abs() > NEAREST_WITHIN
    share = float(is_moved.float().mean())
    far = float((offsets.abs() > ADJACENT_WITHIN).float().mean())
    if share <= MOVED:
        return Moves(share, are_adjacent=not far, are_gradual=False, spare_a_column=False)
    if _is_one_factor(sample, share):
        return Moves(share, are_adjacent=False, are_gradual=False, spare_a_column=False)
    errors = sample.ours - sample.theirs
    errors = errors / errors.square().mean(1, keepdim=True).sqrt()
    errors = errors / errors.square().nanmean(0).sqrt()

    # Zero and the largest codes stay the nearest whatever befalls their neighbours, so only the others testify.
    codes = (sample.ours / sample.units).abs()
    is_telling = (codes > 0.25) & (codes < 3.5)
    chance = (1 - is_moved[is_telling].float().mean()) ** is_telling.sum(0) * is_moved.shape[1]
    exact = float((~is_moved.any(0) & (chance < BY_CHANCE)).float().mean())
    return Moves(
        share,
        are_adjacent=far < NOT_ADJACENT and share < MOST_MOVED_BY_TUNING,
        are_gradual=float(errors.pow(4).nanmean()) < MAX_KURTOSIS,
        spare_a_column=0 < exact <= MAX_EXACT_COLUMNS,
    )


def _is_one_factor(sample: Sample, share: float) -> bool:
    """Whether most moves are undone by rescaling the source, as they are under a wrong global scale."""
    gain = (sample.ours * sample.theirs).sum() / sample.theirs.square().sum()
    rescaled = sample._replace(theirs=sample.theirs * gain).offsets()
    return float((rescaled.abs() > NEAREST_WITHIN).float().mean()) < share / 2
