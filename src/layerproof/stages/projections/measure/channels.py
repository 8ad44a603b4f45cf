"""Finds the channels in which AWQ's factors do not cancel.

A factor fitted to each column would excuse any damage to a whole column, and to the norm that feeds it. But the factor
is not free: it is the inverse of what was folded into that channel of the norm or the projection before.
"""

import math
from collections.abc import Sequence

import torch

from layerproof.formats.decoding import dense
from layerproof.formats.nvfp4.format import BLOCK, MAX_CODE
from layerproof.io.reader import Loaded
from layerproof.stages.projections.folding import FOLDED_FROM, FOLDED_INTO, feeder_of
from layerproof.stages.projections.job import LayerJob, Matrix, Rescaling
from layerproof.stages.projections.measure.batching import RowBatch
from layerproof.stages.projections.measure.compare import SUMS, RowSums, fitted, source_values
from layerproof.stages.projections.measure.sample import SAMPLE_ROWS
from layerproof.stages.projections.measurements import MAX_LOCATIONS, Comparison, Locations

# AWQ's clipping may halve a channel, which leaves it at 6 dB. A doubled or a zeroed one is at 0 dB.
WORST_CHANNEL_DB = 4
SMALLEST_STEP = 0.5 / MAX_CODE  # of a block's largest value: twice the most by which a small value is rounded
TOLERATED = 10 ** (-WORST_CHANNEL_DB / 10)
# Clipping shrinks the largest channel or two of a block. So many that would fit better at another factor are no clip.
MANY_CHANNELS = 0.25
# A column that fits the source's to 13 dB shows its factor to within 2%, so one of 8% is no accident of rounding.
RESOLVED, OWN_FACTOR = 0.05, 0.08


def producers_first(matrices: Sequence[Matrix]) -> list[int]:
    """The matrices' indices, with each after the norm or the projection that feeds it, and otherwise much as stored."""

    def turn(index: int) -> tuple[bool, int, bool]:
        role = matrices[index].role
        return not matrices[index].is_vector, -1 if role.expert is None else role.expert, role.leaf in FOLDED_INTO

    return sorted(range(len(matrices)), key=turn)


class ChannelCheck:
    """Takes the row batches that have a source, in the order of `producers_first`, while they are loaded."""

    def __init__(self, job: LayerJob) -> None:
        self._job = job
        self._compared = {matrix.role: matrix for matrix in job.matrices if matrix.source}
        self._factors: dict[str, torch.Tensor] = {}  # of a norm's elements or a projection's rows, by its name
        self._found: dict[int, tuple[Matrix | None, Locations]] = {}  # a matrix's producer, and its channels

    def add(self, batch: RowBatch, loaded: Loaded, table: torch.Tensor | None) -> None:
        """`table` is the whole matrix's, if this is its last batch."""
        matrix = self._job.matrices[batch.matrix_index]
        if matrix.is_vector:
            if matrix.is_norm:
                ours, theirs = (values[0] + self._job.offset_norms for values in _first_rows(batch, loaded))
                self._factors[matrix.name] = ours / theirs
            return
        if table is not None and matrix.role.leaf in FOLDED_FROM:  # a row too unlike the source's has no factor
            rows = RowSums(*table[:, :SUMS].T)
            self._factors[matrix.name] = rows.gain.where(rows.error < rows.signal * TOLERATED, torch.nan)
        producer = feeder_of(matrix, self._compared)
        if batch.first_row == 0 and matrix.weight.shape[1] % BLOCK == 0 and (producer or matrix.weight.pre_quant_scale):
            factors = self._by_input(producer, matrix) if producer else torch.tensor(1.0)  # if nothing was folded
            self._found[batch.matrix_index] = producer, _mismatched_channels(batch, loaded, factors)

    def _by_input(self, producer: Matrix, matrix: Matrix) -> torch.Tensor:
        """The producer's factors, with those of a head of values once for each query head that reads it."""
        factors = self._factors[producer.name]
        heads = factors.reshape(-1, math.gcd(len(factors), self._job.value_head))
        return heads.repeat_interleave(matrix.weight.shape[1] // len(factors), 0).flatten()

    def filled_in(self, compared: dict[int, Comparison]) -> dict[int, Comparison]:
        """A producer that could not be compared, for the NaN in it, says nothing of its channels."""
        names = {self._job.matrices[index].name for index in compared}
        return compared | {
            index: compared[index]._replace(channels=channels)
            for index, (producer, channels) in self._found.items()
            if index in compared and (producer is None or producer.name in names)
        }


def _first_rows(batch: RowBatch, loaded: Loaded) -> tuple[torch.Tensor, torch.Tensor]:
    return dense(batch.weight, loaded, fast=True)[:SAMPLE_ROWS], source_values(batch.source, loaded)[:SAMPLE_ROWS]


def _mismatched_channels(batch: RowBatch, loaded: Loaded, factors: torch.Tensor) -> Locations:
    """The columns that are far from the source's divided by `factors`. A column's factor shows in its first rows."""
    ours, theirs = _first_rows(batch, loaded)
    factors = factors.to(ours.device)
    if batch.weight.pre_quant_scale is not None:
        factors = factors * loaded[batch.weight.pre_quant_scale].float()
    is_judged = factors.isfinite() & (factors != 0)
    _, wanted = fitted(ours * is_judged, (theirs / factors).where(is_judged, 0), Rescaling.ROWS)
    largest = wanted.where(is_judged, ours).abs().unflatten(1, (-1, BLOCK)).amax(-1)  # [rows, blocks]
    rounding = (largest * SMALLEST_STEP).square().sum(0).repeat_interleave(BLOCK)
    errors = (ours - wanted).square().sum(0).nan_to_num(torch.inf)
    is_far = errors > wanted.square().sum(0) * TOLERATED + rounding
    is_off = errors > (ours - fitted(ours, wanted, Rescaling.COLUMNS)[1]).square().sum(0) + rounding
    for each in (is_off, _have_own_factors(ours, wanted)):
        is_far |= each & ((each & is_judged).float().mean() > MANY_CHANNELS)
    channels = ((is_far & is_judged) | (factors == 0)).nonzero()[:, 0].tolist()
    return Locations(len(channels), tuple((channel,) for channel in channels[:MAX_LOCATIONS]))


def _have_own_factors(ours: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """The columns that plainly follow `wanted`, but at another factor than most do. Mild smoothing leaves no more."""
    blocks = ours.abs().unflatten(1, (-1, BLOCK))
    is_unclipped = (blocks < blocks.amax(-1, keepdim=True)).flatten(1)
    ours, wanted = ours * is_unclipped, wanted * is_unclipped
    gains = (ours * wanted).sum(0) / wanted.square().sum(0)
    noise = (ours - wanted * gains).square().sum(0) / ours.square().sum(0)
    is_resolved = noise < RESOLVED * len(ours) / SAMPLE_ROWS
    logs = gains.log().where(is_resolved, torch.nan)
    return (logs - logs.nanmedian()).abs() > OWN_FACTOR
