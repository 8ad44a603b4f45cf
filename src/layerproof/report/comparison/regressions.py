"""The figures that moved beyond their noise between two runs."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from layerproof.core.stages import Stage
from layerproof.report.comparison.comparable import why_not_comparable
from layerproof.report.ranking import KERNEL_TOLERANCE, SQNR, Measure, by_cell, nan_as_worst
from layerproof.report.record import Change, ChangeKind, Report
from layerproof.report.wording import figure


@dataclass(frozen=True)
class TrackedMetric:
    """A figure whose moves between runs are reported, whether or not it broke a rule."""

    what: str
    read: Callable[[Report], Mapping[str, float]]  # by where it was measured: "in layer 3"
    style: str
    noise: float  # a smaller move is not reported
    relative: bool = False  # `noise` is a share of the smaller figure
    higher_is_worse: bool = True
    of_quality: bool = False  # so it depends on the source, the text and the context too

    def worsening(self, old: float, new: float) -> float:
        """Positive if worse, negative if better, and zero within the noise."""
        sign = 1 if self.higher_is_worse else -1
        old, new = nan_as_worst(sign * old), nan_as_worst(sign * new)
        noise = self.noise * min(abs(old), abs(new)) if self.relative else self.noise
        return 0.0 if old == new or abs(new - old) <= noise < math.inf else new - old


def _cells(measure: Measure) -> Callable[[Report], dict[str, float]]:
    def read(report: Report) -> dict[str, float]:
        worst = ((cell, measure.worst(rows)) for cell, rows in by_cell(report.projections).items())
        return {f"in layer {layer} {kind}": value for (layer, kind), value in worst if value is not None}

    return read


def _cases(report: Report) -> dict[str, float]:
    cases = ((case, case.allowance_used) for case in report.kernel_cases)
    return {f"in {case.stage} {case.kernel} {case.case}": used for case, used in cases if used is not None}


def _layers(report: Report) -> dict[str, float]:
    return {f"in layer {layer.layer}": layer.own_error for layer in report.drift}


def _divergence(report: Report) -> dict[str, float]:
    keys = {"with weights only": "mean_kl", "with activations quantised": "w4a4_mean_kl"}
    return {mode: kl for mode, key in keys.items() if (kl := report.metric(Stage.QUALITY, key)) is not None}


TRACKED_METRICS = (
    # Healthy projections of one recipe lie within 0.8 dB of each other.
    TrackedMetric("SQNR (dB)", _cells(SQNR), ".1f", noise=1.0, higher_is_worse=False),
    # Right kernels use up to about half of the tolerance, so a quarter more is half of their headroom.
    TrackedMetric("kernel tolerance used by projections", _cells(KERNEL_TOLERANCE), ".0%", noise=0.25),
    TrackedMetric("tolerance used by kernel cases", _cases, ".0%", noise=0.25),
    # A quarter more error is 2 dB: twice the spread of healthy projections.
    TrackedMetric("own error", _layers, ".1%", noise=0.25, relative=True, of_quality=True),
    # KL grows with the square of the error, so the same quarter more makes half as much again.
    TrackedMetric("mean KL divergence", _divergence, ".3g", noise=0.5, relative=True, of_quality=True),
)


def regressions(before: Report, after: Report) -> Iterator[Change]:
    """For each metric, its largest move for the worse and for the better, and how many others moved with it."""
    for metric in TRACKED_METRICS:
        old, new = metric.read(before), metric.read(after)
        moves = {where: metric.worsening(old[where], new[where]) for where in new if where in old}
        directions: dict[ChangeKind, int] = {"worse": 1, "better": -1}
        for kind, sign in directions.items():
            if moved := {where: sign * move for where, move in moves.items() if sign * move > 0}:
                where = max(moved, key=moved.__getitem__)
                detail = f"from {figure(old[where], metric.style)} to {figure(new[where], metric.style)}"
                others = f", and {len(moved) - 1:,} more" if len(moved) > 1 else ""
                detail = f"{detail} {where}{others}"
                if why := metric.of_quality and why_not_comparable(before, after):
                    yield Change(kind="not compared", what=metric.what, detail=f"{detail}, but the runs have {why}")
                else:
                    yield Change(kind=kind, what=metric.what, detail=detail)
