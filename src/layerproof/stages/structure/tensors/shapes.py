"""Do the shapes agree with the config, with each other and with their peers'?"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator

from layerproof.core.findings import NotChecked, Rule, Severity, Violation
from layerproof.formats.weight import Weight
from layerproof.models.architecture import AllowedShapes, declared_shapes
from layerproof.models.names import Role
from layerproof.stages.structure.context import Findings, StructureContext, graded

SHAPE_MISMATCH = Rule(
    "shape-mismatch",
    summary="A weight's shape contradicts the config, the weights that it works with, or its peers in other layers.",
    why="Engines refuse a weight that is too small, and may cut one that is too large without a word. In a family "
    "that layerproof does not know, a shape that all layers share and only the config contradicts draws a warning, "
    "or is listed as not checked if its block has parts that layerproof does not know.",
    hint="Check that the config and every shard come from the same model.",
    repair="with --source",
)


# Parts of an attention block or an MLP that leave the formulas for its matrices as they are.
_ORDINARY = re.compile(r"bias$|[qkv]_scale$|\.(q|k|q_a|kv_a|kv)_(layer)?norm$|\.(sinks|shared_expert_gate|inv_freq)$")


def shapes(context: StructureContext) -> Findings:
    """The config is the best witness, so the others are heard only on weights that it has no word on."""
    cases, unjudged = _misfits(context.condensed)
    if cases:
        cases, _ = _misfits(context)
    yield from graded(SHAPE_MISMATCH, cases)
    if unjudged:
        what = f"the shapes of {', '.join(unjudged)} against config.json"
        yield NotChecked(what=what, why="this family builds them its own way; they were compared between layers")


def _misfits(context: StructureContext) -> tuple[list[tuple[Violation, Severity]], list[str]]:
    """Also the parts that differ from the config's formula where that may be by design."""
    declared = declared_shapes(context.architecture)
    is_known = context.architecture.family.known_shapes
    novel = {} if is_known else _novel_parts(context, declared)
    peers: dict[Hashable, list[Weight]] = {}
    fitting = set()
    for weight in context.valid:
        role = context.roles[weight.name]
        peers.setdefault((_peer_group(context, role), novel.get(_block(role))), []).append(weight)
        if weight.shape in declared.get(role.part, ()):
            fitting.add(role.part)
    cases: dict[str, tuple[Violation, Severity]] = {}
    unvouched, unjudged = [], set()
    for group in peers.values():
        role = context.roles[group[0].name]
        allowed = declared.get(role.part, []) if role.stack in ("", context.decoder) else []
        if group[0].is_stack:
            experts = context.architecture.experts or group[0].shape[0]
            allowed = [(experts, *shape[::order]) for shape in allowed for order in (1, -1)]
        misfits = [weight for weight in group if allowed and weight.shape not in allowed]
        is_certain = len(misfits) < len(group) or (is_known and not context.is_mtp(role))
        if misfits and not is_certain:
            # Where the formula fits layers of another kind, several of this kind that agree are built so on purpose.
            has_own_kind = len(misfits) > 1 and role.part in fitting
            if has_own_kind or _block(role) in novel or _has_own_vocabulary(context, misfits[0], fitting):
                misfits = []
                unjudged.add(role.part)
        for weight in misfits:
            detail = f"is {list(weight.shape)}, but config.json makes it {list(allowed[0])}"
            cases[weight.name] = Violation(weight.name, detail), "error" if is_certain else "warning"
        if not allowed or not is_certain:
            unvouched += group
            cases |= {case.tensor: (case, "error") for case in _against_peers(context, group)}
    for case in _against_partners(context, unvouched):
        cases[case.tensor] = case, "error"
    return list(cases.values()), sorted(unjudged)


def _novel_parts(context: StructureContext, declared: AllowedShapes) -> dict[Hashable, frozenset[str]]:
    """By block. One with parts that we do not know, such as linear attention, is not what the formulas describe."""
    novel: dict[Hashable, set[str]] = {}
    for role in context.condensed.roles.values():
        if role.layer is not None and "." in role.part and not (role.part in declared or _ORDINARY.search(role.part)):
            novel.setdefault(_block(role), set()).add(role.part)
    return {block: frozenset(parts) for block, parts in novel.items()}


def _block(role: Role) -> Hashable:
    return role.stack, role.layer, role.part.partition(".")[0]


def _has_own_vocabulary(context: StructureContext, weight: Weight, fitting: set[str]) -> bool:
    """An embedding or a head of a size that another key gives, or an embedding with tokens that are only read."""
    part, architecture = context.roles[weight.name].part, context.architecture
    if part not in ("embed_tokens", "lm_head") or weight.shape[1:] != (architecture.hidden,):
        return False
    has_extra_inputs = "lm_head" in fitting and weight.shape[0] > architecture.size("vocab_size")
    return has_extra_inputs or weight.shape[0] in architecture.sizes_named("vocab")


def _peer_group(context: StructureContext, role: Role) -> Hashable:
    kind = (
        context.architecture.kind_of(role.layer) if role.layer is not None and role.stack == context.decoder else None
    )
    return role.stack, role.part, role.expert is None, context.is_mtp(role), kind


def _against_peers(context: StructureContext, group: list[Weight]) -> Iterator[Violation]:
    """One of a kind among peers that agree. Towers and codecs widen from stage to stage, so only the decoder's."""
    counts = Counter(weight.shape for weight in group)
    if len(counts) == 2 and context.roles[group[0].name].stack == context.decoder:
        (usual, _), (odd, count) = counts.most_common()
        if count == 1:
            peer, weight = (next(each for each in group if each.shape == shape) for shape in (usual, odd))
            yield Violation(weight.name, f"is {list(odd)}, but {peer.name} is {list(usual)}")


def _against_partners(context: StructureContext, weights: list[Weight]) -> Iterator[Violation]:
    """A bias has its weight's outputs, and a gated MLP's three matrices share two sizes."""
    by_role = {context.roles[weight.name]: weight for weight in context.valid}
    experts = context.architecture.experts
    for weight in weights:
        role = context.roles[weight.name]
        if weight.name.endswith(".bias") and len(weight.shape) == 1:
            owner = by_role.get(role._replace(part=role.part.removesuffix(".bias")))
            # A router may score the shared experts too, while its bias balances only the routed ones.
            balances = role.part.endswith(("gate.bias", "router.bias")) and weight.shape == (experts,)
            if owner and len(owner.shape) in (1, 2) and weight.shape[0] not in owner.shape and not balances:
                yield Violation(weight.name, f"is {list(weight.shape)}, but its weight is {list(owner.shape)}")
        elif role.leaf == "gate_proj" and len(weight.shape) == 2:
            up, down = by_role.get(role.sibling("up_proj")), by_role.get(role.sibling("down_proj"))
            shared = 1 if role.layer is None else 2  # a projector's output is wider than its input
            if up and down and not (weight.shape == up.shape and up.shape[:shared] == down.shape[::-1][:shared]):
                sizes = [weight.shape, up.shape, down.shape[::-1]]
                odd = min(zip((weight, up, down), sizes, strict=True), key=lambda pair: sizes.count(pair[1]))[0]
                others = " and ".join(str(list(each.shape)) for each in (weight, up, down) if each is not odd)
                yield Violation(odd.name, f"is {list(odd.shape)}, but the rest of its MLP is {others}")


CHECKS = [shapes]
