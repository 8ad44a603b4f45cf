"""Weights that are absent, or that lack a tensor without which they cannot be decoded."""

from layerproof.checkpoint.description import DamageKind
from layerproof.checkpoint.selection import WEIGHTS
from layerproof.formats.grouping import owner_of
from layerproof.formats.matrices import Rows
from layerproof.formats.weight import Format, Weight
from layerproof.io.tensors import StoredTensor
from layerproof.models.names import module_of, role_of
from layerproof.repair.absent import ABSENT, as_matrix, wanted_weights
from layerproof.repair.context import RepairContext
from layerproof.repair.edits import CannotMendError, Edits
from layerproof.repair.kind import Left, Mend, Steps, mends, one_by_one
from layerproof.repair.restoring import from_the_source, require_plain_headers, unquantised

SHARD_DAMAGE = ("missing-file", "truncated-file", "lfs-pointer", "unreadable-file")
INCOMPLETE = ("missing-scale", "sibling-mismatch", "shape-mismatch", "weight-transposed", "source-shape-mismatch")
NO_INPUT_SCALE = "Its input scale is lost too, and that could only be found by calibrating again."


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
    wanted = wanted_weights(context)
    rows = context.rows_for({name: as_matrix(weight).shape for name, weight in wanted.items()})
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
    assert context.trust is not None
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
    mend = from_the_source(context, as_matrix(weight), rows)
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
