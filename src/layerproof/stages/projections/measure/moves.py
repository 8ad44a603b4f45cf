"""How a sample's codes were moved from the nearest ones. GPTQ, training and damage each move them in their own way."""

from typing import NamedTuple

import torch

from layerproof.stages.projections.measure.sample import Sample

# Half a step and a whole one, and what a quantiser that divides in BF16 adds to them.
NEAREST_WITHIN, ADJACENT_WITHIN = 0.53, 1.03

# Shares of codes that are not the nearest. GPTQ moves 20% to 45%, and rounding in one direction half of them.
MOVED, MOST_MOVED_BY_TUNING = 0.02, 0.3
NOT_ADJACENT = 0.002  # tuned rounding only chooses between a value's two neighbours
MAX_KURTOSIS = 12  # of the moves. GPTQ's is 3 to 6; one code in fifty replaced at random gives over 50.
MAX_EXACT_COLUMNS = 1 / 16  # more is damage that spared a part of each row
BY_CHANCE = 0.05


class Moves(NamedTuple):
    """How a sample's codes differ from the nearest ones."""

    share: float
    are_adjacent: bool
    are_gradual: bool  # many small moves, where damage makes a few large ones
    spare_a_column: bool  # GPTQ has no error to pass on to the column that it starts with


def moves_of(sample: Sample) -> Moves:
    assert sample.units is not None
    distances = sample.offsets().abs_()  # a NaN is beyond no limit
    is_moved = distances > NEAREST_WITHIN
    share, far = _share(is_moved), _share(distances > ADJACENT_WITHIN)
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
    return _share(rescaled.abs() > NEAREST_WITHIN) < share / 2


def _share(mask: torch.Tensor) -> float:
    return int(mask.count_nonzero()) / mask.numel()
