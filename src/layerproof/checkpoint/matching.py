"""Finds each of a checkpoint's matrices in its source, whatever either calls it and however either fuses it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from layerproof.checkpoint.description import Checkpoint
from layerproof.formats.matrices import Rows, matrices, whole
from layerproof.formats.weight import Format, Weight
from layerproof.models.architecture import Architecture
from layerproof.models.families import Family, family_of
from layerproof.models.mistral import ordered_as
from layerproof.models.names import Role, role_of

# Projections that may be stored one under another, in this order.
CONCATENATED = {"gate_up_proj": ("gate_proj", "up_proj"), "qkv_proj": ("q_proj", "k_proj", "v_proj")}
# Granite's stacks of experts, which quantisers store one by one under the usual names.
STACK_PARTS = {"mlp.input_linear": "mlp.experts.gate_up_proj", "mlp.output_linear": "mlp.experts.down_proj"}
BY_TOKEN = (Role("", None, None, "embed_tokens"), Role("", None, None, "lm_head"))  # these have a row for each
HEAD_BIAS = Role("", None, None, "lm_head.bias")  # and this a column


@dataclass
class Matching:
    pairs: dict[str, tuple[Rows, ...]] = field(default_factory=dict)  # a matrix's name to the source's rows
    misshapen: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)  # ours, the source's
    unmatched: list[Weight] = field(default_factory=list)  # in the checkpoint only
    missing: list[Weight] = field(default_factory=list)  # in the source only
    # An embedding and a head whose vocabulary was padded or cut, with our rows and the source's. They are paired too.
    resized: dict[str, tuple[int, int]] = field(default_factory=dict)
    pruned_routers: list[str] = field(default_factory=list)
    columns: dict[str, Sequence[int]] = field(default_factory=dict)  # the source's, for a pruned or resized bias


# From a pruned router and the source's, the number that each remaining expert has in the source.
FindExperts = Callable[[Weight, Weight], Sequence[int]]


def first_experts(router: Weight, _: Weight) -> Sequence[int]:
    """As good as any other choice, for names and shapes."""
    return range(router.shape[0])


def decodable_matrices(checkpoint: Checkpoint, weights: Iterable[Weight]) -> Iterator[Weight]:
    """The matrices of those `weights` that can be decoded, each as [outputs, inputs]."""
    family = family_of(checkpoint.text_config)
    for weight in weights:
        if weight.defect or 0 in weight.shape:
            continue
        if weight.format is Format.PLAIN and _is_stored_transposed(weight, family):
            weight = replace(weight, transposed=True)
        if len(weight.shape) == 3 and role_of(weight.name).part in STACK_PARTS:
            yield from map(weight.expert, range(weight.shape[0]))
        else:
            yield from matrices(weight)


def _is_stored_transposed(weight: Weight, family: Family) -> bool:
    if family.transposed_projections:
        return len(weight.shape) == 2 and role_of(weight.name).layer is not None
    return family.transposed_stacks and weight.is_stack


def _role(matrix: Weight) -> Role:
    role = role_of(matrix.name)
    if role.part.startswith("attention."):  # Pixtral's tower has it so in transformers too
        return role._replace(part=role.part.replace("attention", "self_attn", 1))
    return role._replace(part=STACK_PARTS[role.part]) if role.expert is not None and role.part in STACK_PARTS else role


def match(checkpoint: Checkpoint, source: Checkpoint, find_experts: FindExperts = first_experts) -> Matching:
    """A weight that cannot be decoded has no pair, but its source is not missing either."""
    weights = (weight for module in checkpoint.modules.values() for weight in module)
    ours = [(_role(matrix), matrix) for matrix in decodable_matrices(checkpoint, weights)]
    theirs = {_role(matrix): matrix for matrix in decodable_matrices(source, source.weights.values())}
    left, total = (Architecture(model.text_config).experts for model in (checkpoint, source))
    routers = ((role, one, theirs[role]) for role, one in ours if left < total and role.is_router and role in theirs)
    kept = {
        role[:2]: find_experts(router, original)
        for role, router, original in routers
        if (router.shape, original.shape[0]) == ((left, original.shape[1]), total)
    }
    theirs = _renumbered(theirs, kept) if kept else theirs
    by_name = {matrix.name: matrix for role, matrix in theirs.items() if role[:2] not in kept}
    by_role = dict(ours)
    interleaved = family_of(source.text_config).interleaved_gate_up
    may_be_resized = _fits_its_vocabulary(checkpoint, by_role) and _fits_its_vocabulary(source, theirs)
    bias_shapes = tuple((1, Architecture(model.text_config).size("vocab_size")) for model in (checkpoint, source))
    matching = Matching()
    used: set[str] = set()
    for role, matrix in ours:
        same = by_name.get(matrix.name) or theirs.get(role)
        same = same and ordered_as(matrix.name, same, source.config, checkpoint.config)
        if same is None and role.part == "lm_head":  # a quantiser may write out the head that the source ties
            same = theirs.get(role._replace(part="embed_tokens"))
        parts = (whole(same),) if same else _joined(role, theirs) or _split(role, by_role, theirs, interleaved)
        if not parts:
            matching.unmatched.append(matrix)
            continue
        used.update(part.weight.name for part in parts)
        shape: tuple[int, ...] = (sum(len(part.keep) for part in parts), parts[0].weight.shape[1])
        if same and (experts := kept.get(role[:2])) and shape != matrix.shape:
            if role.is_router and matrix.shape == (len(experts), shape[1]):
                parts, shape = tuple(Rows(same, range(expert, expert + 1)) for expert in experts), matrix.shape
                matching.pruned_routers.append(matrix.name)
            elif role.is_router_bias and (matrix.shape, shape) == ((1, len(experts)), (1, total)):
                matching.columns[matrix.name], shape = experts, matrix.shape
        if same and may_be_resized and role in BY_TOKEN and shape != matrix.shape and shape[1] == matrix.shape[1]:
            matching.resized[matrix.name] = matrix.shape[0], shape[0]
            parts, shape = _shared_tokens(matrix, same), matrix.shape
        if may_be_resized and role == HEAD_BIAS and shape != matrix.shape and (matrix.shape, shape) == bias_shapes:
            matching.resized[matrix.name] = matrix.shape[1], shape[1]
            matching.columns[matrix.name], shape = range(min(matrix.shape[1], shape[1])), matrix.shape
        if shape == matrix.shape:
            matching.pairs[matrix.name] = parts
        else:
            matching.misshapen[matrix.name] = (matrix.shape, shape)
    excused = {role_of(weight.name) for weight in checkpoint.weights.values() if weight.defect}
    matching.missing = [
        matrix
        for role, matrix in theirs.items()
        if matrix.name not in used and not {role, role._replace(expert=None)} & excused
    ]
    return matching


def _fits_its_vocabulary(model: Checkpoint, by_role: dict[Role, Weight]) -> bool:
    vocabulary = Architecture(model.text_config).size("vocab_size")
    return all(by_role[role].shape[0] == vocabulary for role in BY_TOKEN if role in by_role)


def _shared_tokens(ours: Weight, theirs: Weight) -> tuple[Rows, ...]:
    """The source's rows, as far as both have them. Rows that pad ours have no original, and stand for themselves."""
    rows, their_rows = ours.shape[0], theirs.shape[0]
    return (Rows(theirs, range(rows)),) if rows < their_rows else (whole(theirs), Rows(ours, range(their_rows, rows)))


def _renumbered(theirs: dict[Role, Weight], kept: dict[tuple[str, int | None], Sequence[int]]) -> dict[Role, Weight]:
    """The source as pruning left it."""
    numbers = {layer: {old: new for new, old in enumerate(experts)} for layer, experts in kept.items()}
    left = {}
    for role, matrix in theirs.items():
        if role.expert is None or role[:2] not in numbers:
            left[role] = matrix
        elif role.expert in numbers[role[:2]]:
            left[role._replace(expert=numbers[role[:2]][role.expert])] = matrix
    return left


def _joined(role: Role, theirs: dict[Role, Weight]) -> tuple[Rows, ...]:
    """We hold fused what the source holds apart."""
    members = [theirs.get(role.sibling(leaf)) for leaf in CONCATENATED.get(role.leaf, ())]
    found = [member for member in members if member is not None]
    if len(found) < len(members) or len({member.shape[1] for member in found}) != 1:
        return ()
    return tuple(map(whole, found))


def _split(role: Role, ours: dict[Role, Weight], theirs: dict[Role, Weight], interleaved: bool) -> tuple[Rows, ...]:
    """We hold apart what the source holds fused."""
    for fused_leaf, leaves in CONCATENATED.items():
        if role.leaf in leaves and (fused := theirs.get(role.sibling(fused_leaf))):
            place, rows = leaves.index(role.leaf), range(fused.shape[0])
            if interleaved:
                return (Rows(fused, rows[place :: len(leaves)]),)
            heights = [ours.get(role.sibling(leaf), ours[role]).shape[0] for leaf in leaves]
            if sum(heights) != len(rows):
                return (whole(fused),)  # reported as a shape that differs
            return (Rows(fused, rows[sum(heights[:place]) :][: heights[place]]),)
    return ()
