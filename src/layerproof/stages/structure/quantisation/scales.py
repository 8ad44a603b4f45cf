"""Are the global, input and KV-cache scales numbers that a quantiser could have measured?"""

import math
from collections.abc import Hashable, Iterator
from itertools import islice
from statistics import median

from layerproof.core.findings import Rule, Severity, Violation
from layerproof.engines.engine import FUSED_GROUPS
from layerproof.io.tensors import FP8_FLOATS, WIDE_FLOATS
from layerproof.stages.structure.context import Findings, StructureContext, graded
from layerproof.stages.structure.context.scale_values import (
    GLOBAL,
    INPUT,
    KV,
    KV_ENDINGS,
    ScalarScale,
    is_alive,
    typical_scale,
)

BAD_GLOBAL_SCALE = Rule(
    "bad-global-scale",
    summary="A weight's global scale is zero, negative or not finite.",
    why="It multiplies the whole weight, which becomes zero, changes sign or fills the model with NaN.",
    hint="Quantise again. Look for a weight that was all zeros, or still on the meta device, when it was measured.",
    repair="with --source",
)
BAD_INPUT_SCALE = Rule(
    "bad-input-scale",
    summary="An input scale is zero, negative or not finite.",
    why="W4A4 kernels divide the activations by it. For NVFP4 it is a warning when no target is a Blackwell card, "
    "since elsewhere activations stay in 16 bits.",
    hint="Calibrate again with every expert active, and check the calibration run for overflow.",
)
BAD_KV_SCALE = Rule(
    "bad-kv-scale",
    summary="A KV-cache scale is zero, negative, not finite or an integer.",
    why="With a quantised cache, vLLM stops on an assertion or attention returns garbage.",
    hint="Calibrate the KV cache again, or remove all its scales so that engines use 1.0.",
)
RULE_FOR = {GLOBAL: BAD_GLOBAL_SCALE, INPUT: BAD_INPUT_SCALE, KV: BAD_KV_SCALE}

# Distances from the peers' median. The largest weights of a projection, super weights included, stay within a few
# tens of times of each other across a healthy model.
FAR = 32
TOO_FAR = 256
# A few layers' down_proj sees activations thousands of times the usual, and a scale that is too large costs nothing
# until the block scales' range of 28,672 is used up.
FAR_ABOVE_FOR_INPUTS = 256
FAR_ABOVE_FOR_DOWN_PROJ = 28_672
FAR_BELOW_FOR_INPUTS = 128
TOO_FAR_FOR_INPUTS = 512
# These read a norm's output, or an average of values made from one, which has no massive activations.
STEADY_INPUTS = frozenset({"o_proj", "qkv_proj", "gate_up_proj", "q_b_proj", "kv_b_proj"}).union(*FUSED_GROUPS)
RECIPROCAL_WITHIN = 10  # an outlier whose reciprocal is this near the median was stored upside down
MASSIVE_ACTIVATION = 1e5  # up to this an input may be a true outlier, wherever its reciprocal falls

FALLBACK = 1.0  # what quantisers write for an expert that is dead or was never calibrated
DEAD_WEIGHT = 1e-3  # the largest value of a trained projection is over ten times this
SAMPLED_PEERS = 8
MIN_PEERS = 3  # for a median to mean anything


ABSURD_SCALE = Rule(
    "absurd-scale",
    summary="A global, input or KV-cache scale implies values that no model has.",
    why="ModelOpt stores amax / 2688 and compressed-tensors its reciprocal. A conversion that renames the scale "
    "without inverting it is off by a factor of millions.",
    hint="If the scale was converted from the other dialect, store its reciprocal. Otherwise quantise again.",
    repair="if it is a reciprocal, and any other global scale with --source",
)
SCALE_OUTLIER = Rule(
    "scale-outlier",
    summary="A scale is far from those of the same projection in other layers and experts.",
    why="It was damaged, or measured on the wrong data. Healthy models have outliers too, so a moderate distance, a "
    "nearly dead expert and the fallback value 1.0 draw a warning.",
    hint="Run `check` with --source, which tells a true outlier from a wrong global scale.",
    repair="with --source, if it is a global scale",
)


def scale_values(context: StructureContext) -> Findings:
    scalar_scales = context.scalar_scales
    for kind, rule in RULE_FOR.items():
        invalid = (scale for scale in scalar_scales if scale.kind is kind and not scale.is_valid)
        yield from graded(rule, (_case(context, scale, "", "error") for scale in invalid))
    yield from BAD_KV_SCALE.over(_kv_scales_cast_to_integers(context))
    absurd, outliers, dead = [], [], _dead_experts(context)
    for scale, usual, has_peers in _with_medians(context):
        if detail := _absurdity(scale, usual, is_dead=_expert_of(scale) in dead):
            absurd.append(_case(context, scale, detail, "error", abs(math.log(scale.multiplier / usual))))
        elif severity := _outlier_severity(context, scale, usual):
            if not has_peers and scale.kind is not GLOBAL:  # different projections see very different activations
                severity = "warning"
            ratio = scale.multiplier / usual
            distance = f"{ratio:,.0f}x larger" if ratio > 1 else f"{1 / ratio:,.0f}x smaller"
            detail = f", which implies values {distance} than its peers'"
            if scale.stored == FALLBACK:
                detail += " and marks a dead or uncalibrated layer"
            outliers.append(_case(context, scale, detail, severity, abs(math.log(ratio))))
    yield from graded(ABSURD_SCALE, absurd)
    yield from graded(SCALE_OUTLIER, outliers)


def _kv_scales_cast_to_integers(context: StructureContext) -> Iterator[Violation]:
    for weight in context.condensed.weights:
        if weight.name.endswith(KV_ENDINGS) and weight.data and weight.data.dtype not in WIDE_FLOATS | FP8_FLOATS:
            yield Violation(weight.name, f"is {weight.data.dtype}, which cannot hold a scale")


def _with_medians(context: StructureContext) -> Iterator[tuple[ScalarScale, float, bool]]:
    """Each valid scale, with the median of the plausible ones among its peers, and whether it has any."""
    groups: dict[Hashable, list[ScalarScale]] = {}
    for scale in context.scalar_scales:
        if scale.is_valid:
            role = context.roles[scale.weight]
            groups.setdefault((scale.kind, scale.full_range, role.stack, role.part), []).append(scale)
    of_kind: dict[Hashable, list[float]] = {}
    for group in groups.values():
        of_kind.setdefault((group[0].kind, group[0].full_range), []).extend(_plausible(group))
    overall = {kind: median(values) for kind, values in of_kind.items() if values}
    for group in groups.values():
        values = _plausible(group)
        if len(values) >= MIN_PEERS:
            usual = median(values)
            yield from ((scale, usual, True) for scale in group)
            continue
        # Of two there is no telling which is the odd one. It must be far from the other and from all of its kind.
        for scale in group:
            others = [value for value in values if value != scale.multiplier] or values[1:]
            anchors = [*others, overall.get((scale.kind, scale.full_range), scale.multiplier)]
            nearest = min(anchors, key=lambda anchor: abs(math.log(anchor) - math.log(scale.multiplier)))
            yield scale, nearest, bool(others)


def _plausible(group: list[ScalarScale]) -> list[float]:
    return [scale.multiplier for scale in group if scale.is_plausible and scale.stored != FALLBACK]


def _absurdity(scale: ScalarScale, usual: float, *, is_dead: bool) -> str | None:
    is_reciprocal = 1 / RECIPROCAL_WITHIN < usual * scale.multiplier < RECIPROCAL_WITHIN
    is_reciprocal &= scale.multiplier > usual * TOO_FAR and scale.stored != FALLBACK
    is_reciprocal &= scale.kind is not INPUT or scale.amax > MASSIVE_ACTIVATION
    if not is_reciprocal and (scale.is_plausible or (is_dead and scale.is_vanishing)):
        return None
    detail = f", which implies values up to {scale.amax:.3g}"
    if is_reciprocal or (scale.amax > 1 and scale._replace(multiplier=1 / scale.multiplier).is_plausible):
        detail += f". Its reciprocal would imply {scale.full_range / scale.multiplier:.3g}"
    return detail


def _outlier_severity(context: StructureContext, scale: ScalarScale, usual: float) -> Severity | None:
    ratio, role = scale.multiplier / usual, context.roles[scale.weight]
    is_expert = "experts" in role.part
    if scale.stored == FALLBACK and (
        scale.kind is not GLOBAL or (is_expert and not is_alive(context.checkpoint, scale))
    ):
        return "warning" if ratio > FAR and scale.kind is not KV else None  # some exporters raise KV scales to 1
    if scale.kind is GLOBAL:
        is_far = not 1 / FAR < ratio < FAR
        is_too_far = ratio > TOO_FAR or (ratio < 1 / TOO_FAR and not is_expert)
        is_too_far = is_too_far or (ratio > FAR and _is_large_throughout(context, scale, usual))
    else:
        above = FAR_ABOVE_FOR_DOWN_PROJ if role.leaf == "down_proj" else FAR_ABOVE_FOR_INPUTS
        is_far = not 1 / FAR_BELOW_FOR_INPUTS < ratio < above
        is_too_far = ratio < 1 / TOO_FAR_FOR_INPUTS and not is_expert and role.leaf != "down_proj"
        is_too_far |= ratio > TOO_FAR_FOR_INPUTS and role.leaf in STEADY_INPUTS
    return "error" if is_too_far else "warning" if is_far else None


def _is_large_throughout(context: StructureContext, scale: ScalarScale, usual: float) -> bool:
    """A super weight raises the global scale and leaves the typical block alone. A wrong global scale raises both."""
    alike = (each for each in context.scalar_scales if each.kind is GLOBAL and each.full_range == scale.full_range)
    peers = islice((each for each in alike if usual / 2 < each.multiplier < usual * 2), SAMPLED_PEERS)
    ours, theirs = (
        typical_scale(context.checkpoint, scale),
        [typical_scale(context.checkpoint, peer) or 0.0 for peer in peers],
    )
    return ours is not None and any(theirs) and ours > FAR * max(theirs)


def _dead_experts(context: StructureContext) -> set[Hashable]:
    """Those with a weight so small that what reaches their down_proj may be as good as nothing."""
    small = (each for each in context.scalar_scales if each.kind is GLOBAL and each.amax < DEAD_WEIGHT)
    unset = (each for each in context.scalar_scales if each.kind is GLOBAL and each.stored == FALLBACK)
    return {_expert_of(each) for each in (*small, *unset) if "experts" in each.weight}


def _expert_of(scale: ScalarScale) -> Hashable:
    return scale.weight.rpartition(".")[0], scale.item


def _case(
    context: StructureContext, scale: ScalarScale, detail: str, severity: Severity, badness: float = 0.0
) -> tuple[Violation, Severity]:
    if scale.is_nvfp4_input and severity == "error":
        severity = context.input_scale_severity
    verb = "is" if scale.kind is KV else f"has the {scale.leaf}"
    measured = scale.stored if math.isfinite(scale.stored) else None
    subject = scale.name if scale.kind is GLOBAL else f"{scale.name}.{scale.leaf}"  # a source vouches for weights only
    detail = f"{verb} {scale.stored:.4g}{detail}"
    return Violation(scale.name, detail, measured, badness=badness, subject=subject), severity


CHECKS = [scale_values]
