"""Which weights are to be restored, and under what names, dtypes and shapes: their peers', or else the source's."""

import re
from collections.abc import Iterator

from layerproof.engines.modules import spellings
from layerproof.formats.matrices import matrices
from layerproof.formats.nvfp4.format import BLOCK
from layerproof.formats.weight import Dialect, Format, Weight
from layerproof.models.names import Role, module_of, role_of, with_expert
from layerproof.repair.context import RepairContext
from layerproof.repair.edits import new_tensor

ABSENT = ("missing-weight", "missing-layer", "missing-expert", "missing-mtp")

Site = tuple[str, int | None, int | None]  # a role's stack, layer and expert


def wanted_weights(context: RepairContext) -> dict[str, Weight]:
    """By name, each with new tensors."""
    structure, broken = context.structure, _broken(context)
    errors = context.named_by("missing-from-checkpoint", *ABSENT, errors_only=True)
    roles = set(map(role_of, (*errors, *structure.lost, *broken)))
    missing = {each.name for each in structure.matching.missing if _is_needed(context, role_of(each.name), roles)}
    present = {role_of(name) for name in context.checkpoint.weights if name not in broken}

    # The source may hold as one matrix several that are absent here, so each is looked for under our own name.
    sites = {role[:3] for role in (*roles, *map(role_of, missing)) if role.layer is not None}
    candidates = [each for each in _like_their_peers(context, sites, broken) if role_of(each.name) not in present]
    paired = context.rows_for({weight.name: as_matrix(weight).shape for weight in candidates})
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


def as_matrix(weight: Weight) -> Weight:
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
