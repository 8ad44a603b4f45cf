"""Are the global, input and KV-cache scales numbers that a quantiser could have measured?"""

import math
from collections.abc import Hashable, Iterator
from statistics import median

from layerproof.checkpoint.files import LocalFiles
from layerproof.checkpoint.weights import Format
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
MASSIVE_ACTIVATION = 1e5  # up to this an input may be a true outlier, wherever its reciprocal falls

FALLBACK = 1.0  # what quantisers write for an expert that is dead or was never calibrated
PEEK_BYTES = 1024
CODE_MAGNITUDES = 0x77  # a byte of two codes, less their signs
LARGE_SCALE = 0x60  # 32 in E4M3
MIN_PEERS = 3  # for a median to mean anything


def scale_values(survey: Survey) -> Results:
    readings = survey.readings
    for kind, rule in RULE_FOR.items():
        invalid = (reading for reading in readings if reading.kind is kind and not reading.is_valid)
        yield from graded(rule, (_case(survey, reading, "", "error") for reading in invalid))
    absurd, outliers = [], []
    for reading, usual, has_peers in _with_medians(survey):
        if detail := _absurdity(reading, usual):
            absurd.append(_case(survey, reading, detail, "error", abs(math.log(reading.multiplier / usual))))
        elif severity := _outlier_severity(survey, reading, usual):
            if not has_peers and reading.kind is not GLOBAL:  # different projections see very different activations
                severity = "warning"
            ratio = reading.multiplier / usual
            distance = f"{ratio:,.0f}x larger" if ratio > 1 else f"{1 / ratio:,.0f}x smaller"
            detail = f", which implies values {distance} than its peers'"
            if reading.stored == FALLBACK:
                detail += " and marks a dead or uncalibrated layer"
            outliers.append(_case(survey, reading, detail, severity, abs(math.log(ratio))))
    yield from graded(rules.ABSURD_SCALE, absurd)
    yield from graded(rules.SCALE_OUTLIER, outliers)


def _with_medians(survey: Survey) -> Iterator[tuple[Reading, float, bool]]:
    """Each valid scale, with the median of the plausible ones among its peers, and whether it has any."""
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
        if len(values) >= MIN_PEERS:
            usual = median(values)
            yield from ((reading, usual, True) for reading in group)
            continue
        # Of two there is no telling which is the odd one. It must be far from the other and from all of its kind.
        for reading in group:
            others = [value for value in values if value != reading.multiplier] or values[1:]
            anchors = [*others, overall.get((reading.kind, reading.full_range), reading.multiplier)]
            nearest = min(anchors, key=lambda anchor: abs(math.log(anchor) - math.log(reading.multiplier)))
            yield reading, nearest, bool(others)


def _plausible(group: list[Reading]) -> list[float]:
    return [reading.multiplier for reading in group if reading.is_plausible and reading.stored != FALLBACK]


def _absurdity(reading: Reading, usual: float) -> str | None:
    is_reciprocal = 1 / RECIPROCAL_WITHIN < usual * reading.multiplier < RECIPROCAL_WITHIN
    is_reciprocal &= reading.multiplier > usual * TOO_FAR and reading.stored != FALLBACK
    is_reciprocal &= reading.kind is not INPUT or reading.amax > MASSIVE_ACTIVATION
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
    if reading.stored == FALLBACK and (reading.kind is not GLOBAL or (is_expert and not _is_alive(survey, reading))):
        return "warning" if ratio > FAR and reading.kind is not KV else None  # some exporters raise KV scales to 1
    if reading.kind is GLOBAL:
        is_far = not 1 / FAR < ratio < FAR
        is_too_far = ratio > TOO_FAR or (ratio < 1 / TOO_FAR and not is_expert)
    else:
        above = FAR_ABOVE_FOR_DOWN_PROJ if role.leaf == "down_proj" else FAR_ABOVE_FOR_INPUTS
        is_far = not 1 / FAR_BELOW_FOR_INPUTS < ratio < above
        is_too_far = ratio < 1 / TOO_FAR_BELOW_FOR_INPUTS and not is_expert and role.leaf != "down_proj"
    return "error" if is_too_far else "warning" if is_far else None


def _is_alive(survey: Survey, reading: Reading) -> bool:
    """Whether its first blocks hold values in the hundreds at a global scale of 1. Not asked of a hub model."""
    files, weight = survey.checkpoint.files, survey.checkpoint.weights[reading.weight]
    if not isinstance(files, LocalFiles) or weight.format is not Format.NVFP4:
        return False
    weight = weight if reading.item is None else weight.expert(reading.item)
    assert weight.data and weight.scales
    codes, scales = (
        files.read(each.file, each.offset, min(each.length, PEEK_BYTES)) for each in (weight.data, weight.scales)
    )
    return any(pair & CODE_MAGNITUDES for pair in codes) and max(scales) >= LARGE_SCALE


def _case(
    survey: Survey, reading: Reading, detail: str, severity: Severity, badness: float = 0.0
) -> tuple[Case, Severity]:
    if reading.is_nvfp4_input and severity == "error":
        severity = survey.input_scale_severity
    subject = "is" if reading.kind is KV else f"has the {reading.leaf}"
    measured = reading.stored if math.isfinite(reading.stored) else None
    return Case(reading.name, f"{subject} {reading.stored:.4g}{detail}", measured, badness=badness), severity
