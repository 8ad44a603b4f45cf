"""Ranks runs by their KL divergence from one source on one text, and says which differences are real."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from layerproof.report.figures import REAL_ERRORS, WayFigures, ways_of
from layerproof.report.ranking import nan_as_worst
from layerproof.report.record import Report

AS_SERVED = "each as it is served"
FEWEST_RUNS = 8  # of tokens; with fewer, the error is itself too unsure to judge by


@dataclass(frozen=True)
class Contrast:
    """One run's figure less another's."""

    value: float
    error: float  # one standard error
    runs: int  # of tokens that were paired; 0 if a report lacks them, and the error is then too wide

    @property
    def reading(self) -> str:
        if not math.isfinite(self.value + self.error):
            return "not finite"
        if 0 < self.runs < FEWEST_RUNS:
            return "too few tokens to tell"
        said = "real" if abs(self.value) > REAL_ERRORS * self.error else "within the error"
        return said if self.runs else f"{said}, unpaired"


def contrasts(way: WayFigures, other: WayFigures) -> tuple[Contrast, Contrast]:
    """In KL divergence and in top-1 agreement."""
    kl, top1 = way.mean_kl - other.mean_kl, way.top1_agreement - other.top1_agreement
    return (
        _paired(kl, way.run_kl, other.run_kl) or Contrast(kl, math.hypot(way.mean_kl_se, other.mean_kl_se), 0),
        _paired(top1, way.run_top1, other.run_top1)
        or Contrast(top1, math.hypot(way.top1_agreement_se, other.top1_agreement_se), 0),
    )


def _paired(value: float, ours: list[float], theirs: list[float]) -> Contrast | None:
    """Text that is hard for one export is hard for the other, and that part of their errors cancels."""
    if (runs := len(ours)) != len(theirs) or runs < 2:
        return None
    differences = [one - other for one, other in zip(ours, theirs, strict=True)]
    mean = sum(differences) / runs
    return Contrast(value, math.hypot(*(each - mean for each in differences)) / math.sqrt(runs * (runs - 1)), runs)


Standing = list[tuple[int, WayFigures]]  # runs by their positions, the lowest KL divergence first


def standings(reports: Sequence[Report], positions: Sequence[int]) -> dict[str, Standing]:
    """For each way of serving and each target, and for each run's own way. One that another contains is left out."""
    tables: dict[str, Standing] = defaultdict(list)
    served = []
    for position in positions:
        ways = ways_of(reports[position])
        for way in ways:
            for title in (*way.targets, way.name):
                tables[title].append((position, way))
        judged = [way for way in ways if way.judged] or ways
        served.append((position, max(judged, key=lambda way: nan_as_worst(way.mean_kl))))
    kept: dict[str, Standing] = {}
    for title, table in sorted([*tables.items(), (AS_SERVED, served)], key=lambda item: len(item[1]), reverse=True):
        if not any(all(entry in other for entry in table) for other in kept.values()):
            kept[title] = sorted(table, key=lambda entry: nan_as_worst(entry[1].mean_kl))
    return dict(sorted(kept.items(), key=lambda item: not all(entry in item[1] for entry in served)))
