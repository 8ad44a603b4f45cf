"""Were channels scaled up in one tensor and down in the one that feeds it? Damage does not cancel so."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from layerproof.io.reader import Reader
from layerproof.models.families import Family
from layerproof.models.names import Role
from layerproof.stages.projections.folding import ROWS_UNTOUCHED, producer_of
from layerproof.stages.projections.job import Matrix, Rescaling
from layerproof.stages.projections.measure.compare import fitted
from layerproof.stages.projections.measure.sample import Sample, read_sample

# Of the factors' logarithms. Rounding alone spreads those fitted to 128 rows by 0.01, and a cast moves one by 0.004.
RESCALED_SPREAD, CHANGED = 0.04, 0.02
LEFT_OVER = 0.6  # of the spread, once the producer's factors are multiplied in
MIN_CHANNELS = 32
NEGATIVE_SHARE = 0.2  # no norm that multiplies by w has this many negative weights


class ChannelLink(NamedTuple):
    """A projection, and the norm or the projection whose outputs are its inputs."""

    consumer: Sample
    producer: Sample
    columns: torch.Tensor  # the logarithms of the consumer's factors

    @property
    def is_from_norm(self) -> bool:
        return self.producer.matrix.is_vector

    def folded(self, offset_norms: bool) -> torch.Tensor:
        """The logarithms of the producer's factors, for the channels that its sample has."""
        if self.is_from_norm:
            return ((self.producer.ours + offset_norms) / (self.producer.theirs + offset_norms))[0].log()
        return _log_factors(self.producer).nanmedian(1).values


def links_of(samples: Sequence[Sample], compared: Mapping[Role, Matrix], reader: Reader) -> list[ChannelLink]:
    return [
        ChannelLink(sample, read_sample(producer, reader), _log_factors(sample).nanmedian(0).values)
        for sample in samples
        if (producer := producer_of(sample.matrix, compared))
        if producer.is_vector or not any(part.weight.transposed for part in producer.source)
    ]


def has_offset_norms(family: Family, links: Sequence[ChannelLink]) -> bool:
    """Whether the norms multiply by 1 + w. In a family that is not known, the form under which the factors cancel."""
    if family.plain_norms or family.offset_norms:
        return family.offset_norms
    links = [link for link in links if link.is_from_norm and link.consumer.matrix.role.leaf in ROWS_UNTOUCHED]
    if any((link.producer.theirs < 0).float().mean() > NEGATIVE_SHARE for link in links):
        return True

    def left_over(offset_norms: bool) -> float:
        logs = (link.columns + link.folded(offset_norms) for link in links)
        return sum(float(each.abs().nan_to_num(1, 1).mean()) for each in logs)

    return left_over(True) < left_over(False)


def is_smoothed(
    samples: Sequence[Sample], links: Sequence[ChannelLink], offset_norms: bool, *, is_declared: bool
) -> bool:
    """If it is declared, one half of a link is enough: the other may have been lost, which the rules then say."""
    names = {sample.matrix.name for sample in samples}
    for link in (link for link in links if link.consumer.matrix.name in names):
        folded = link.folded(offset_norms)
        columns = link.columns[: len(folded)]
        if len(folded) >= MIN_CHANNELS and _spread(columns + folded) < LEFT_OVER * _spread(columns):
            return True
        if is_declared and link.is_from_norm and not (folded.abs() <= CHANGED).all():
            return True
    return is_declared and any(_has_column_factors(sample) for sample in samples)


def _has_column_factors(sample: Sample) -> bool:
    nearest = fitted(sample.ours, sample.theirs, Rescaling.BOTH)[1]
    fits = (sample.ours - nearest).square().sum() < nearest.square().sum() / 10
    return bool(fits) and _spread((nearest / sample.theirs).log().nanmedian(0).values) > RESCALED_SPREAD


def _log_factors(sample: Sample) -> torch.Tensor:
    return (fitted(sample.ours, sample.theirs, Rescaling.BOTH)[1] / sample.theirs).log()


def _spread(logs: torch.Tensor) -> float:
    """NaN, which fails every comparison, if most channels have no factor."""
    finite = logs[logs.isfinite()]
    return float((finite - finite.median()).abs().mean()) if len(finite) > len(logs) / 2 else torch.nan
