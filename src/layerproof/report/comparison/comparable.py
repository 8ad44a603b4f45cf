"""Whether two runs measured the same thing."""

from collections.abc import Sequence

from layerproof.core.identity import ModelIdentity
from layerproof.core.stages import Stage
from layerproof.report.figures import ways_of
from layerproof.report.record import Report
from layerproof.report.wording import flattened


def same_model(old: ModelIdentity | None, new: ModelIdentity | None) -> bool:
    if old is None or new is None:
        return old is new
    if old.fingerprint and new.fingerprint:
        return old.fingerprint == new.fingerprint
    return (old.id, old.revision) == (new.id, new.revision)


def why_not_comparable(report: Report, other: Report) -> str | None:
    """Of two runs that both measured a KL divergence. Reads on from "they have"."""
    if not same_model(report.source, other.source):
        return "different sources"
    ours, theirs = report.metrics(Stage.QUALITY), other.metrics(Stage.QUALITY)
    if ours.get("context") != theirs.get("context"):
        return "different context lengths"
    # A report from before `tokens_digest` knows its text only by the setting.
    texts = [
        metrics.get("tokens_digest") or (metrics.get("tokens"), dict(flattened(run.settings)).get("quality.text"))
        for run, metrics in ((report, ours), (other, theirs))
    ]
    return None if texts[0] == texts[1] else "different texts or tokenizers"


def comparable_sets(reports: Sequence[Report]) -> list[list[int]]:
    """The positions of the runs that measured a KL divergence, in sets that can be ranked, the largest first."""
    sets: list[list[int]] = []
    for position, report in enumerate(reports):
        if not ways_of(report):
            continue
        alike = (each for each in sets if not any(why_not_comparable(report, reports[other]) for other in each))
        if found := next(alike, None):
            found.append(position)
        else:
            sets.append([position])
    return sorted(sets, key=len, reverse=True)
