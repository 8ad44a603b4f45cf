"""Modules put back unquantised: those that were asked for, and the rest of a fused group that has such a member."""

from collections.abc import Iterator, Sequence

from layerproof.core.errors import UsageError
from layerproof.formats.patterns import BadPatternError, NameList
from layerproof.formats.weight import Format
from layerproof.models.names import role_of
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.edits import CannotMendError
from layerproof.repair.protocol import Left, Mend, Steps, mends
from layerproof.repair.restoring import unquantised


def require_modules(context: RepairContext) -> None:
    for pattern in context.bf16:
        if not any(_named(context, [pattern])):
            example = next((weight.name for weight in context.structure.nvfp4), "model.layers.0.mlp.down_proj")
            raise UsageError(f"--bf16 {pattern!a} names no module. Give a name such as {example!a}, or a glob.")


def _named(context: RepairContext, patterns: Sequence[str]) -> Iterator[str]:
    """A module stands for all that it holds. The entries of either quantiser's list will do."""
    try:
        listed = NameList(patterns)
        for name in context.structure.roles if patterns else ():
            spelled = [name, name.removeprefix("model."), f"model.{name}"]
            if listed.matches_parent([f"{each}.weight" for each in spelled]) or listed.matches_regex(spelled):
                yield name
    except BadPatternError as error:
        raise UsageError(f"--bf16: {error}") from None


@mends(needs_measurements=True)
def chosen_modules(context: RepairContext, _: list[str]) -> Steps:
    names = list(_named(context, context.bf16))
    pairs = context.structure.matching.pairs
    for name in (name for name in names if any(rows.weight.format is Format.NVFP4 for rows in pairs.get(name, ()))):
        raise UsageError(f"--bf16: the source holds {name} in NVFP4 too. Give the model that was quantised.")
    return _put_back(context, names, "Put back unquantised from the source, with all that engines run as one with it.")


@mends("fused-precision-mismatch", needs_measurements=True)
def mixed_groups(context: RepairContext, names: list[str]) -> Steps:
    context.trusted_source()
    experts = [name for name in names if role_of(name).is_routed]
    if experts:
        yield Left("All of its layer's experts would have to be unquantised. --bf16 does that.", experts)
    what = "Put back unquantised from the source, as its fused group was in several formats."
    yield from _put_back(context, [name for name in names if not role_of(name).is_routed], what)


def _put_back(context: RepairContext, names: list[str], what: str) -> Steps:
    """One kernel runs a fused group, and one all of a layer's routed experts, so each goes back whole or not at all."""
    weights, roles = context.checkpoint.weights, context.structure.roles
    groups: dict[object, list[str]] = {}
    experts: dict[object, list[str]] = {roles[name][:2]: [] for name in names if roles[name].is_routed}
    for name, role in roles.items():
        if role.is_routed and role[:2] in experts:
            experts[role[:2]].append(name)
    for name in (name for name in names if not roles[name].is_routed):
        members = sorted([name, *(each.name for each in context.fused_with(name))])
        groups[members[0]] = members
    for group in (*groups.values(), *experts.values()):
        quantised = [weights[name] for name in group if name in weights and weights[name].format is not Format.PLAIN]
        try:
            steps = []
            for weight in quantised:
                context.trust.require_restorable(weight.name)
                if weight.is_stack:
                    raise CannotMendError("Engines name a stack of unquantised experts in each family's own way.")
                edits = unquantised(context, weight.name, weight.shape, context.source_rows(weight.name))
                steps.append(Mend(what, [weight.name], edits, "from the source"))
        except CannotMendError as error:
            yield Left(str(error), group)
        else:
            yield from steps


@mends("engine-refuses", needs_measurements=True)
def unquantisable(context: RepairContext, names: list[str]) -> Steps:
    """Routers and the like, which a target's engine builds unquantised whatever the config says."""
    structure = context.structure

    def is_refused(name: str) -> bool:
        module, scheme = structure.schemes.module_of(name), structure.schemes.scheme_of(name)
        leaf = structure.roles[name].leaf
        return any(
            leaf in each.refused_in_nvfp4 or (scheme and each.never_quantises(module, scheme))
            for each in structure.engines
        )

    dialects = {declaration.dialect for declaration in structure.schemes.declarations[:1]}
    is_loaded = all(dialects <= engine.readers.keys() for engine in structure.engines)
    errors = context.named_by("engine-refuses", errors_only=True) if is_loaded else []
    layers = [name for name in errors if name in structure.roles and not structure.roles[name].is_routed]
    what = "Put back unquantised from the source, as the engine loads it in no other way."
    return _put_back(context, list(filter(is_refused, layers)), what)
