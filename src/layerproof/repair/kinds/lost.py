"""Weights that are absent, or that lack a tensor without which they cannot be decoded."""

import re
from collections.abc import Iterator

from layerproof.checkpoint.description import DamageKind
from layerproof.checkpoint.selection import WEIGHTS
from layerproof.engines.modules import spellings
from layerproof.formats.grouping import owner_of
from layerproof.formats.matrices import Rows, matrices
from layerproof.formats.nvfp4.format import BLOCK
from layerproof.formats.weight import Dialect, Format, Weight
from layerproof.io.tensors import StoredTensor
from layerproof.models.names import Role, module_of, role_of, with_expert
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.edits import CannotMendError, Edits, new_tensor
from layerproof.repair.protocol import Left, Mend, Steps, mends, one_by_one
from layerproof.repair.restoring import from_the_source, require_plain_headers, unquantised

SHARD_DAMAGE = ("missing-file", "truncated-file", "lfs-pointer", "unreadable-file")
ABSENT = ("missing-weight", "missing-layer", "missing-expert", "missing-mtp")
INCOMPLETE = ("missing-scale", "sibling-mismatch", "shape-mismatch", "weight-transposed", "source-shape-mismatch")
NO_INPUT_SCALE = "Its input scale is lost too, and that could only be found by calibrating again."

Site = tuple[str, int | None, int | None]  # a role's stack, layer and expert


@mends(*SHARD_DAMAGE, *ABSENT, *INCOMPLETE, "index-mismatch", "missing-from-checkpoint", needs_measurements=True)
def weights(context: RepairContext, names: list[str]) -> Steps:
    """A damaged shard is mended whole or not at all: without it, nothing would show what is still lost."""
    shards = [damage for damage in context.checkpoint.damage if damage.file.endswith(WEIGHTS)]
    if not shards and all(name.endswith(".json") for name in names):
        return
    context.trusted_source()
    if any(damage.kind is DamageKind.OUTSIDE for damage in shards):
        raise CannotMendError("A shard lies outside the checkpoint. Move it in.")
    if not all(context.draft.can_hold(damage.file) for damage in shards):
        raise CannotMendError("The index gives a shard a name that no file of the copy can have.")
    wanted = _wanted_weights(context)
    rows = context.rows_for({name: _as_matrix(weight).shape for name, weight in wanted.items()})
    steps = list(one_by_one(wanted, lambda name: _restored(context, wanted[name], rows.get(name))))
    made = {tensor.name for step in steps if isinstance(step, Mend) for tensor in step.edits.tensors}
    whole_again = {name for step in steps if isinstance(step, Mend) for name in step.names}
    listed = [*(context.checkpoint.index or ()), *(name for damage in shards for name in damage.lost)]
    gone = {name for name in listed if name not in context.checkpoint.tensors and name not in made}
    forgotten = {name for name in gone if owner_of(name) in whole_again}  # the scales of what is now unquantised
    reasons = [step.why for step in steps if isinstance(step, Left)]
    if shards and (reasons or gone - forgotten):
        reason = next(iter(reasons), None) or f"The source has no {min(gone - forgotten)}."
        raise CannotMendError(f"Copy the shard again, since not all that it held can be restored. {reason}")
    yield Left(next(iter(reasons), "The source does not have it in a form that can be put in its place."))
    yield from steps
    if whole_again and (shards or forgotten):
        files = [damage.file for damage in shards]
        edits = Edits(rebuilt=set(files), forgotten=forgotten)
        yield Mend("Wrote the shard and its index anew.", files, edits, "from the source")


def _restored(context: RepairContext, weight: Weight, rows: tuple[Rows, ...] | None) -> Mend:
    name, old = weight.name, context.checkpoint.weights.get(weight.name)
    context.trust.require_the_same_basis(name)
    require_plain_headers(context)
    if rows is None:
        raise CannotMendError(f"The source has no {name} of the shape that it should have.")
    input_scale = _input_scale(context, weight, old)
    if weight.input_scale and input_scale is None:
        if not _is_among_quantised_experts(context, name):
            what = "Restored from the source unquantised, as its input scale is lost too."
            return Mend(what, [name], unquantised(context, name, weight.shape, rows), "from the source")
        if context.structure.input_scale_severity == "error" or weight.format is not Format.NVFP4:
            raise CannotMendError(NO_INPUT_SCALE)
    mend = from_the_source(context, _as_matrix(weight), rows)
    if weight.format is Format.PLAIN:  # under the shape that it is stored in
        assert weight.data is not None
        [content] = mend.edits.tensors.values()
        mend.edits.tensors = {weight.data: content}
    if weight.input_scale and input_scale:
        mend.edits.tensors[weight.input_scale] = context.draft.content_of(input_scale)
    mend.edits.dropped |= set(old.tensors if old else ())
    return mend


def _is_among_quantised_experts(context: RepairContext, name: str) -> bool:
    """One kernel runs all of a layer's experts, so it cannot be unquantised alone."""
    layer = context.checkpoint.modules.get(module_of(name), ())
    quantised = (weight for weight in layer if weight.format is not Format.PLAIN)
    return role_of(name).is_routed and any(role_of(weight.name).is_routed for weight in quantised)


def _input_scale(context: RepairContext, weight: Weight, old: Weight | None) -> StoredTensor | None:
    """Its own if that is still there, or else that of a projection with the same input."""
    if (wanted := weight.input_scale) is None:
        return None
    form = wanted.name.removeprefix(weight.name), wanted.dtype, wanted.length
    for holder in filter(None, (old, *context.fused_with(weight.name))):
        if (found := holder.input_scale) and (found.name.removeprefix(holder.name), found.dtype, found.length) == form:
            return found
    return None


def _wanted_weights(context: RepairContext) -> dict[str, Weight]:
    """Those to restore, by name, with new tensors. Their names, dtypes and shapes are their peers', or the source's."""
    structure, broken = context.structure, _broken(context)
    errors = context.named_by("missing-from-checkpoint", *ABSENT, errors_only=True)
    roles = set(map(role_of, (*errors, *structure.lost, *broken)))
    missing = {each.name for each in structure.matching.missing if _is_needed(context, role_of(each.name), roles)}
    present = {role_of(name) for name in context.checkpoint.weights if name not in broken}

    # The source may hold as one matrix several that are absent here, so each is looked for under our own name.
    sites = {role[:3] for role in (*roles, *map(role_of, missing)) if role.layer is not None}
    candidates = [each for each in _like_their_peers(context, sites, broken) if role_of(each.name) not in present]
    paired = context.rows_for({weight.name: _as_matrix(weight).shape for weight in candidates})
    parts = {name: {part.weight.name for part in rows} for name, rows in paired.items()}
    wanted = {
        each.name: each for each in candidates if role_of(each.name) in roles or missing & parts.get(each.name, set())
    }

    covered = present | set(map(role_of, wanted)) | {role_of(part) for name in wanted for part in parts.get(name, ())}
    ours = {role_of(name): name for name in (*structure.lost, *broken)}
    for theirs in context.trusted_source().weights.values():
        role = role_of(theirs.name)
        if (theirs.name in missing or role in ours) and role not in covered and not (theirs.is_stack or theirs.defect):
            name = ours.get(role) or _in_our_layer(context, theirs.name)
            wanted[name] = _still_in_nvfp4(context, name, theirs.shape) or _as_in_the_source(theirs, name)
    return wanted


def _as_matrix(weight: Weight) -> Weight:
    return next(matrices(weight))


def _broken(context: RepairContext) -> set[str]:
    """If the config agrees with a shape that is not the source's, the change was meant."""
    weights = context.checkpoint.weights
    broken = {name for name, each in weights.items() if each.defect and each.format is not Format.UNSUPPORTED}
    broken |= context.structure.matching.misshapen.keys() & context.named_by("shape-mismatch", errors_only=True)
    return {name for name in broken if name in weights and role_of(name).layer is not None}


def _is_needed(context: RepairContext, role: Role, errors: set[Role]) -> bool:
    """What plain serving can do without is restored only if the config declares it, or it was in a damaged shard."""
    structure = context.structure
    if structure.is_mtp(role):
        return bool(structure.architecture.mtp_layers)
    if role.leaf == "lm_head":
        return structure.config.needs_head or role in errors
    return structure.has_unread_shard or role in errors


def _like_their_peers(context: RepairContext, sites: set[Site], broken: set[str]) -> Iterator[Weight]:
    """Every weight that other layers and experts have, as it would be at each site."""
    peers: dict[tuple[str, bool, str], dict[Format, Weight]] = {}
    for weight in context.structure.valid:
        role = role_of(weight.name)
        if role.layer is not None and weight.name not in broken and not weight.is_stack:
            peers.setdefault((role.stack, role.expert is None, role.part), {}).setdefault(weight.format, weight)
    shapes = {role_of(name): weight.shape for name, weight in context.trusted_source().weights.items()}
    for stack, layer, expert in sorted(sites, key=str):
        for (*kind, part), by_format in peers.items():
            if kind == [stack, expert is None]:
                peer = next(iter(by_format.values()))
                name = _moved(peer.name, Role(stack, layer, expert, part))
                shape = shapes.get(role_of(name), peer.shape)  # layers of different kinds may differ
                declared = Format.PLAIN if by_format.keys() == {Format.PLAIN} else _declared_format(context, name)
                alike = by_format.get(declared)
                if alike and (alike.shape == shape or declared in (Format.PLAIN, Format.NVFP4)):
                    yield _like(alike, name, shape)
                else:
                    yield Weight(name, Format.PLAIN, data=new_tensor(f"{name}.weight", "BF16", shape))


def _declared_format(context: RepairContext, name: str) -> Format:
    """Quantisers leave MTP layers alone."""
    role, schemes = role_of(name), context.structure.schemes
    names = spellings(name, role)
    for declaration in schemes.declarations[:1] if not context.structure.is_mtp(role) else ():
        if not (declaration.dialect or Dialect.MODELOPT).spec.excludes(declaration.excluded, names):
            scheme = declaration.scheme_of(names, is_expert=role.is_routed)
            is_said = scheme is not None and scheme.format is not Format.PLAIN
            return scheme.format if scheme and is_said else declaration.method_format or Format.PLAIN
    return Format.PLAIN


def _like(peer: Weight, name: str, shape: tuple[int, ...]) -> Weight:
    shapes = {"data": shape} if peer.format is Format.PLAIN else {}
    if peer.format is Format.NVFP4 and shape != peer.shape:
        shapes = {"data": (shape[0], shape[-1] // 2), "scales": (shape[0], shape[-1] // BLOCK)}
    tensors = {field: getattr(peer, field) for field in ("data", "scales", "global_scale", "input_scale")}
    fresh = {
        field: new_tensor(name + tensor.name.removeprefix(peer.name), tensor.dtype, shapes.get(field, tensor.shape))
        for field, tensor in tensors.items()
        if tensor
    }
    return Weight.of(name, peer.format, fresh, dialect=peer.dialect)


def _moved(name: str, role: Role) -> str:
    """A peer's name, as the weight with this role has it."""
    layer = module_of(name)
    name = re.sub(r"\d+$", str(role.layer), layer) + name.removeprefix(layer)
    return name if role.expert is None else with_expert(name, role.expert)


def _in_our_layer(context: RepairContext, name: str) -> str:
    """The source's name, under the prefix that the checkpoint's layers have."""
    role = role_of(name)
    layers = context.structure.layers.get(role.stack)
    return _moved(next(iter(layers.values())) + name.removeprefix(module_of(name)), role) if layers else name


def _still_in_nvfp4(context: RepairContext, name: str, shape: tuple[int, ...]) -> Weight | None:
    """For a weight that is broken in every layer, and so has no peer: any other of its dialect shows the tensors."""
    old = context.checkpoint.weights.get(name)
    if old is None or old.format is not Format.NVFP4 or old.shape != shape or len(shape) != 2 or shape[1] % BLOCK:
        return None
    others = (each for each in context.structure.nvfp4 if not (each.defect or each.is_stack or each.swizzled))
    alike = (each for each in others if (each.dialect, not each.input_scale) == (old.dialect, not old.input_scale))
    return next((_like(each, name, shape) for each in alike), None)


def _as_in_the_source(theirs: Weight, name: str) -> Weight:
    """Unquantised, whatever the source's format."""
    assert theirs.data is not None
    is_plain = theirs.format is Format.PLAIN
    suffix, dtype = (theirs.data.name.removeprefix(theirs.name), theirs.data.dtype) if is_plain else (".weight", "BF16")
    return Weight(name, Format.PLAIN, data=new_tensor(name + suffix, dtype, theirs.shape))
