"""Are the global, input and KV-cache scales numbers that a quantiser could have measured?"""

import math
from collections.abc import Hashable, Iterator
from statistics import median

from layerproof.checks.structure.readings import GLOBAL, INPUT, KV, Reading
from layerproof.checks.structure.survey import Results, Survey, graded
from layerproof.report.findings import Case, Severity
from layerproof.report.rules import scales as rules

RULE_FOR = {GLOBAL: rules.BAD_GLOBAL_SCALE, INPUT: rules.BAD_INPUT_SCALE, KV: rules.BAD_KV_SCALE}

# Distances from the peers' median. The largest weights of a projection, super weights included, stay within a few
# tens of times of each other across a healthy model.
FAR = 32
TOO_FAR = 256
# A few layers' down_proj sees activations thousands of times the usual, and a scale that is too large costs nothing
# until the block scales' range of 28,672 is used up.
FAR_ABOVE_FOR_INPUTS = 256
FAR_ABOVE_FOR_DOWN_PROJ = 28_672
FAR_BELOW_FOR_INPUTS = 128
TOO_FAR_BELOW_FOR_INPUTS = 512
RECIPROCAL_WITHIN = 10  # an outlier whose reciprocal is this near the median was stored upside down

FALLBACK = 1.0  # what quantisers write for an expert that is dead or was never calibrated
MIN_PEERS = 3  # with fewer there is no telling which is the odd one, and all scales of the kind serve as peers


def scale_values(survey: Survey) -> Results:
    readings = survey.readings
    for kind, rule in RULE_FOR.items():
        invalid = (reading for reading in readings if reading.kind is kind and not reading.is_valid)
        yield from graded(rule, (_case(survey, reading, "", "error") for reading in invalid))
    absurd, outliers = [], []
    for reading, usual in _with_medians(survey):
        if detail := _absurdity(reading, usual):
            absurd.append(_case(survey, reading, detail, "error", abs(math.log(reading.multiplier / usual))))
        elif severity := _outlier_severity(survey, reading, usual):
            ratio = reading.multiplier / usual
            detail = f", which implies values {max(ratio, 1 / ratio):,.0f}x {'larger' if ratio > 1 else 'smaller'}"
            detail += " than its peers'" + (
                " and marks a dead or uncalibrated layer" if reading.stored == FALLBACK else ""
            )
            outliers.append(_case(survey, reading, detail, severity, abs(math.log(ratio))))
    yield from graded(rules.ABSURD_SCALE, absurd)
    yield from graded(rules.SCALE_OUTLIER, outliers)


def _with_medians(survey: Survey) -> Iterator[tuple[Reading, float]]:
    """Each valid scale, with the median of the plausible ones among its peers."""
    groups: dict[Hashable, list[Reading]] = {}
    for reading in survey.readings:
        if reading.is_valid:
            role = survey.roles[reading.weight]
            groups.setdefault((reading.kind, reading.full_range, role.stack, role.part), []).append(reading)
    of_kind: dict[Hashable, list[float]] = {}
    for group in groups.values():
        of_kind.setdefault((group[0].kind, group[0].full_range), []).extend(_plausible(group))
    overall = {kind: median(values) for kind, values in of_kind.items() if values}
    for group in groups.values():
        values = _plausible(group)
        usual = median(values) if len(values) >= MIN_PEERS else overall.get((group[0].kind, group[0].full_range))
        yield from ((reading, usual or reading.multiplier) for reading in group)


def _plausible(group: list[Reading]) -> list[float]:
    return [reading.multiplier for reading in group if reading.is_plausible and reading.stored != FALLBACK]


def _absurdity(reading: Reading, usual: float) -> str | None:
    is_reciprocal = 1 / RECIPROCAL_WITHIN < usual * reading.multiplier < RECIPROCAL_WITHIN
    is_reciprocal &= reading.multiplier > usual * TOO_FAR and reading.stored != FALLBACK
    is_dead_expert = "experts" in reading.weight and reading.amax < reading.kind.least_amax
    if not is_reciprocal and (reading.is_plausible or is_dead_expert):
        return None
    detail = f", which implies values up to {reading.amax:.3g}"
    if is_reciprocal or (reading.amax > 1 and reading._replace(multiplier=1 / reading.multiplier).is_plausible):
        detail += f". Its reciprocal would imply {reading.full_range / reading.multiplier:.3g}"
    return detail


def _outlier_severity(survey: Survey, reading: Reading, usual: float) -> Severity | None:
    ratio, role = reading.multiplier / usual, survey.roles[reading.weight]
    is_expert = "experts" in role.part
    if reading.stored == FALLBACK:  # also a whole recipe, and the floor of some exporters' KV-cache scales
        return "warning" if is_expert and ratio > FAR else None
    if reading.kind is GLOBAL:
        is_far = not 1 / FAR < ratio < FAR
        is_too_far = ratio > TOO_FAR or (ratio < 1 / TOO_FAR and not is_expert)
    else:
        above = FAR_ABOVE_FOR_DOWN_PROJ if role.leaf == "down_proj" else FAR_ABOVE_FOR_INPUTS
        is_far = not 1 / FAR_BELOW_FOR_INPUTS < ratio < above
        is_too_far = ratio < 1 / TOO_FAR_BELOW_FOR_INPUTS and not is_expert and role.leaf != "down_proj"
    return "error" if is_too_far else "warning" if is_far else None


def _case(
    survey: Survey, reading: Reading, detail: str, severity: Severity, badness: float = 0.0
) -> tuple[Case, Severity]:
    if reading.is_nvfp4_input and severity == "error":
        severity = survey.input_scale_severity
    subject = "is" if reading.kind is KV else f"has the {reading.leaf}"
    measured = reading.stored if math.isfinite(reading.stored) else None
    return Case(reading.name, f"{subject} {reading.stored:.4g}{detail}", measured, badness=badness), severity
