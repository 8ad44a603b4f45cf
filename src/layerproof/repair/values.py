"""Reads the values of a matrix of the draft or of the source, never many rows at once."""

import math
from collections.abc import Callable

import torch

from layerproof.formats.matrices import Rows, cut
from layerproof.formats.weight import Weight
from layerproof.repair.copy.content import batch_rows
from layerproof.repair.copy.draft import Draft
from layerproof.repair.copy.edits import CannotMendError
from layerproof.stages.projections.measure.compare import source_values

SAMPLE_ELEMENTS = 2**17  # these give a matrix's gain to a thousandth, and its SQNR to 0.05 dB


def values_of(draft: Draft, rows: tuple[Rows, ...], start: int, stop: int) -> torch.Tensor:
    """Some rows in fp32, of the draft or of the source."""
    parts = cut(rows, start, stop)
    return source_values(parts, draft.load(tensor for part in parts for tensor in part.weight.tensors))


def sample_of(draft: Draft, rows: tuple[Rows, ...]) -> torch.Tensor:
    return values_of(draft, rows, 0, sample_rows(rows[0].weight))


def sample_rows(matrix: Weight) -> int:
    return max(1, SAMPLE_ELEMENTS // matrix.shape[1])


def sqnr_db(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """Infinite if they are equal, and minus that if either is not finite."""
    noise = (ours - theirs).double().square().sum()
    decibels = float(10 * (theirs.double().square().sum() / noise).log10()) if noise else math.inf
    return -math.inf if math.isnan(decibels) else decibels


def amax_of(draft: Draft, rows: tuple[Rows, ...]) -> float:
    amax = float(reduced(draft, rows, lambda values: values.abs().amax()[None]).amax())
    if not math.isfinite(amax):
        raise CannotMendError("The source's tensor is not finite either.")
    return amax


def reduced(draft: Draft, rows: tuple[Rows, ...], reduce: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """What `reduce` makes of each batch of rows, end to end."""
    total, step = sum(len(part.keep) for part in rows), batch_rows(rows[0].weight.shape[1])
    return torch.cat([reduce(values_of(draft, rows, start, start + step)) for start in range(0, total, step)])
