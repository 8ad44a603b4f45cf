"""Matrices and plain tensors whose values are not the source's, made from it again."""

from layerproof.checkpoint.recipe import Recipe
from layerproof.formats.matrices import matrices
from layerproof.formats.weight import Format, Weight
from layerproof.models.names import role_of
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.edits import CannotMendError, Edits, new_tensor
from layerproof.repair.protocol import Mend, Steps, mends, one_by_one
from layerproof.repair.restoring import from_the_source

DAMAGE = (
    "source-deviation",
    "damaged-rows",
    "damaged-codes",
    "plain-tensor-differs",
    "weight-transposed",
    "weights-exchanged",
    "scales-swizzled",
    "global-scale-off",
    "global-scale-inverted",
    "bad-global-scale",
    "nan-block-scale",
    "negative-block-scale",
    "non-finite-values",
    "zeroed-tensor",
    "zeroed-codes",
    "zeroed-rows",
)
# These may be true of the source too. Where they are not, one of the rules above names the same weight.
SYMPTOMS = ("absurd-magnitude", "magnitude-outlier", "scale-outlier", "marlin-flushed-scales")


@mends(*DAMAGE, *SYMPTOMS, needs_measurements=True)
def values(context: RepairContext, names: list[str]) -> Steps:
    """Only errors: a warning of these rules is about what a quantiser may have done on purpose."""
    trust, damaged = context.trust, set(context.named_by(*DAMAGE, errors_only=True))
    exchanged = set(context.named_by("weights-exchanged"))
    trust.require_the_source()

    def restored(name: str) -> Mend | None:
        matrix = context.matrices.get(name)
        if matrix is None or name not in damaged or name in context.structure.matching.misshapen:
            return None
        trust.require_the_same_basis(name)
        if matrix.format is Format.PLAIN and trust.recipe is Recipe.TRAINED and role_of(name).layer is not None:
            raise CannotMendError("The checkpoint was trained on after quantising, and this tensor may have been too.")
        if name in exchanged and _has_anothers_input_scale(context, matrix):
            raise CannotMendError("It holds another's input scale too, and its own would take calibrating again.")
        return from_the_source(context, matrix, context.source_rows(name))

    return one_by_one(names, restored)


def _has_anothers_input_scale(context: RepairContext, matrix: Weight) -> bool:
    """Some quantisers give a layer's experts one input scale, and Marlin reads none."""
    role, read = role_of(matrix.name), context.draft.content_of
    if matrix.input_scale is None or role.expert is None or context.structure.input_scale_severity != "error":
        return False
    peers = (each for other, each in context.by_role.items() if other._replace(expert=role.expert) == role)
    scales = [read(peer.input_scale).read() for peer in peers if peer.input_scale]
    return 1 < scales.count(read(matrix.input_scale).read()) < len(scales)


@mends("router-bias-cast-down", needs_measurements=True)
def router_biases(context: RepairContext, names: list[str]) -> Steps:
    context.trusted_source()

    def restored(name: str) -> Mend:
        old, rows = context.checkpoint.weights[name].data, context.source_rows(name)
        assert old is not None
        wide = new_tensor(old.name, "F32", old.shape)
        mend = from_the_source(context, next(matrices(Weight(name, Format.PLAIN, data=wide))), rows)
        [content] = mend.edits.tensors.values()
        return mend._replace(edits=Edits(tensors={wide: content}, dropped={old}))

    return one_by_one(names, restored)
