"""Engines run a fused group as one matrix, so its members must share a format and a global scale."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from statistics import median

from layerproof.core.findings import Finding, Rule, Severity, Violation
from layerproof.engines import ENGINES
from layerproof.engines.engine import FUSED_GROUPS
from layerproof.engines.gpus import GPUS
from layerproof.formats.weight import Format, Weight
from layerproof.models.names import Role
from layerproof.stages.structure.context import Findings, StructureContext, condensed_first, graded
from layerproof.stages.structure.context.scale_values import GLOBAL, INPUT, ScalarScale
from layerproof.stages.structure.quantisation.scales import FAR_BELOW_FOR_INPUTS

SAME_WITHIN = 1e-6  # a few roundings of fp32, as when a converter takes reciprocals


FUSED_SCALE_MISMATCH = Rule(
    "fused-scale-mismatch",
    summary="Projections that engines fuse into one matrix have different global scales.",
    why="Each decodes perfectly by itself, but the engine keeps one scale for the group and the other members grow "
    "or shrink. For ModelOpt's experts it is a warning when every target is SGLang on a B200, which keeps both. "
    "It is one too for torchao with no target, since transformers fuses nothing.",
    hint="Export again with fused scales shared.",
    repair="at a loss of under 1 dB, which --source may avoid",
)
FUSED_PRECISION_MISMATCH = Rule(
    "fused-precision-mismatch",
    summary="Projections that engines fuse into one matrix, or the experts of one layer, are in different formats.",
    why="One kernel computes the group, so the engine refuses it or reads some members in the wrong format.",
    hint="Quantise all of the group or none of it.",
    repair="with --source",
)


def fused_groups(context: StructureContext) -> Findings:
    """Only NVFP4 has global scales, for which every expert must be looked at."""
    return (_mismatches if context.nvfp4 else condensed_first(_mismatches))(context)


def _mismatches(context: StructureContext) -> Findings:
    by_role = {context.roles[weight.name]: weight for weight in context.valid if len(weight.shape) > 1}
    scales: dict[str, list[ScalarScale]] = {}
    for scale in context.scalar_scales:
        if scale.kind is GLOBAL:
            scales.setdefault(scale.weight, []).append(scale)
    mixed = {case.tensor: case for case in _mixed_experts(by_role)}
    alike: dict[tuple[tuple[str, ...], bool], list[list[Weight]]] = {}
    for leaves, role, members in _groups(by_role):
        formats = [member.format for member in members]
        if len(set(formats)) > 1 and not any(member.name in mixed for member in members):
            odd = min(members, key=lambda member: (formats.count(member.format), member.format is not Format.PLAIN))
            other = next(member for member in members if member.format is not odd.format)
            mixed[odd.name] = Violation(
                odd.name, f"is {odd.format}, but is fused with {other.name}, which is {other.format}"
            )
        elif set(formats) == {Format.NVFP4}:
            alike.setdefault((leaves, role.is_routed), []).append(members)
    yield from FUSED_PRECISION_MISMATCH.over(mixed.values())
    for (_, are_experts), groups in alike.items():
        yield from _unequal_scales(context, groups, scales, are_experts=are_experts)


def _groups(by_role: dict[Role, Weight]) -> Iterator[tuple[tuple[str, ...], Role, list[Weight]]]:
    for role in by_role:
        for leaves in _led_by(role.part):
            members = [member for leaf in leaves if (member := by_role.get(role.sibling(leaf)))]
            if len(members) > 1:
                yield leaves, role, members


@lru_cache(maxsize=4096)  # thousands of experts share a few parts
def _led_by(part: str) -> list[tuple[str, ...]]:
    return [leaves for leaves in FUSED_GROUPS if part.rpartition(".")[2] == leaves[0] and "cross_attn" not in part]


def _mixed_experts(by_role: dict[Role, Weight]) -> Iterator[Violation]:
    peers: dict[tuple[str, int | None, str], list[Weight]] = {}
    for role, weight in by_role.items():
        if role.expert is not None:
            peers.setdefault((role.stack, role.layer, role.part), []).append(weight)
    for weights in peers.values():
        [(usual, _)] = Counter(weight.format for weight in weights).most_common(1)
        for weight in weights:
            if weight.format is not usual:
                yield Violation(weight.name, f"is {weight.format}, but its layer's other experts are {usual}")


def _unequal_scales(
    context: StructureContext, groups: list[list[Weight]], scales: dict[str, list[ScalarScale]], *, are_experts: bool
) -> Iterator[Finding]:
    """`groups` are of one kind. A stack of experts gives a group for each of its scales."""
    total, unequal = 0, []
    for members in groups:
        for scalar_scales in zip(*(scales.get(member.name, ()) for member in members), strict=False):
            total += 1
            values = [scale.multiplier for scale in scalar_scales]
            # A scale that is wrong in itself has its own finding. A dead expert's is not, but must be shared too.
            valid = [each for each in scalar_scales if each.is_plausible or (are_experts and each.is_vanishing)]
            is_comparable = len(valid) == len(scalar_scales) and any(each.is_plausible for each in valid)
            if is_comparable and max(values) > min(values) * (1 + SAME_WITHIN):
                odd = [scale for scale in reversed(scalar_scales) if values.count(scale.multiplier) == 1]
                unequal.append((max(values) / min(values), [scale.name for scale in odd]))
    if not unequal:
        return
    unequal.sort(key=lambda group: group[0], reverse=True)
    *others, last = (member.name.rpartition(".")[2] for member in groups[0])
    worst, typical = unequal[0][0], median(ratio for ratio, _ in unequal)
    message = (
        f"{', '.join(others)} and {last} have different global scales in {len(unequal):,} of {total:,} "
        f"{'experts' if are_experts else 'layers'} (median {typical:.4g}x, worst {worst:.4g}x)."
    )
    dialect = groups[0][0].dialect
    if are_experts:
        effect = f"vLLM decodes both with {others[0]}'s scale."
    else:
        change = "shrink" if dialect and dialect.spec.stores_divisors else "grow"
        effect = f"vLLM and SGLang keep the largest stored scale, so the other members {change}."
    layer = context.layer_of(groups[0][0])
    fates = {each: ENGINES[each.engine].unequal_scales(GPUS[each.gpu], layer) for each in context.targets}
    severity: Severity = "warning" if set(fates.values()) == {"kept"} else "error"
    if refusing := [str(target) for target, fate in fates.items() if fate == "refused"]:
        refusal = f"As {' and '.join(refusing)} it is refused at start-up."
        effect = refusal if len(refusing) == len(fates) else f"{refusal} Elsewhere, {effect}"
    hint = f"{effect} {FUSED_SCALE_MISMATCH.hint}"
    if dialect and not dialect.spec.shares_fused_scales:
        severity = severity if context.targets else "warning"
        hint = f"{dialect} never shares them. Serve it with transformers, or export it with another quantiser."
    yield FUSED_SCALE_MISMATCH.at(
        message,
        [name for _, names in unequal for name in names],
        count=len(unequal),
        measured=worst,
        limit=1.0,
        severity=severity,
        hint=hint,
    )


INPUTS_WITHIN = 1.125  # one step of an E4M3 block scale
FUSED_INPUT_SCALE_MISMATCH = Rule(
    "fused-input-scale-mismatch",
    severity="warning",
    summary="Projections that engines fuse, and that so read one input, have different input scales.",
    why="W4A4 kernels keep the largest stored value. In ModelOpt's dialect that is the widest range, which costs "
    "little. compressed-tensors stores divisors, so it is the narrowest and clips: an error for a Blackwell target. "
    "Experts get the widest range in both, and draw nothing.",
    hint="Give every member of the group the input scale that has the widest range.",
)


def fused_input_scales(context: StructureContext) -> Findings:
    if context.targets and not any(target.multiplies_fp4 for target in context.targets):
        return
    by_role = {role: weight for weight in context.nvfp4 if not (role := context.roles[weight.name]).is_routed}
    scales = {each.weight: each for each in context.scalar_scales if each.kind is INPUT} if by_role else {}
    shared = {each.weight: each.multiplier for each in context.scalar_scales if each.kind is GLOBAL} if scales else {}
    cases: list[tuple[Violation, Severity]] = []
    for _, _, members in _groups(by_role):
        own = [scales[member.name] for member in members if member.name in scales and not member.pre_quant_scale]
        if len(own) < 2 or not all(scale.is_plausible for scale in own) or not context.layer_of(members[0]).is_w4a4:
            continue  # a scale that is wrong in itself has its own finding
        narrowest, *_, widest = sorted(own, key=lambda scale: scale.multiplier)
        ratio, dialect = widest.multiplier / narrowest.multiplier, members[0].dialect
        clips = bool(context.targets and dialect and dialect.spec.stores_divisors)
        # An outlier, and a member that was quantised apart from the rest, have their own findings.
        is_told = ratio >= FAR_BELOW_FOR_INPUTS or len({shared.get(member.name) for member in members}) > 1
        if ratio > INPUTS_WITHIN and (clips or not is_told):
            detail = f"has an input range {ratio:.4g}x narrower than {widest.name}, with which it is fused"
            case = Violation(narrowest.name, detail, ratio, INPUTS_WITHIN, badness=ratio)
            cases.append((case, "error" if clips else "warning"))
    yield from graded(FUSED_INPUT_SCALE_MISMATCH, cases)


CHECKS = [fused_groups, fused_input_scales]
