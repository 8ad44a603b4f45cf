"""A projection that is too large or too small throughout, as when a scale was applied twice or not at all.

NVFP4's magnitude is its global scale's, which the structure stage holds to the same distances.
"""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from layerproof.checkpoint.weights import Format
from layerproof.checks.projections.coverage import Measured
from layerproof.checks.projections.readings import Values
from layerproof.checks.projections.value_rules import Fault
from layerproof.checks.structure.scales import DEAD_WEIGHT, FAR, MIN_PEERS, TOO_FAR
from layerproof.report.findings import Case
from layerproof.report.rules.projections import MAGNITUDE_OUTLIER

LARGE_WEIGHT = 1.0  # a projection that stays under this is not too large, but has peers that are dead


def magnitude_outliers(measured: Measured) -> Iterator[Fault]:
    """Peers are the same projection in other layers and experts, or all projections if those are too few."""
    projections = [
        (item, reading)
        for item, reading in measured
        if item.role.stack == "layers" and item.role.part.endswith("_proj") and reading.values.is_sound
    ]
    judged = [(item, each) for item, each in projections if item.weight.format is not Format.NVFP4]
    if not judged:
        return
    peers: dict[str, list[Values]] = defaultdict(list)
    for item, reading in projections:
        peers[item.role.part].append(reading.values)
    overall = _usual([reading.values for _, reading in projections])
    usual = {part: _usual(group) if len(group) >= MIN_PEERS else overall for part, group in peers.items()}
    for item, reading in judged:
        if reading.agreement is not None:
            continue  # the source is the better witness
        ours, theirs = reading.values, usual[item.role.part]
        ratio = ours.amax / theirs.amax
        # A super weight raises the largest value, and leaves the least row alone.
        if ratio > FAR and ours.least_row > FAR * theirs.least_row and ours.amax > LARGE_WEIGHT:
            detail = f"is {ratio:,.0f}x larger than its peers, and every row of it is far larger"
            yield Fault(MAGNITUDE_OUTLIER, Case(item.weight.name, detail, ratio, FAR, ratio))
        elif ratio < 1 / TOO_FAR and ours.amax < DEAD_WEIGHT and not item.role.is_routed:
            detail = f"is {1 / ratio:,.0f}x smaller than its peers"
            yield Fault(MAGNITUDE_OUTLIER, Case(item.weight.name, detail, ratio, 1 / TOO_FAR, 1 / ratio))


def _usual(group: list[Values]) -> Values:
    return Values(median(values.amax for values in group), median(values.least_row for values in group))
