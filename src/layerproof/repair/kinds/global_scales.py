"""A wrong global scale over codes and block scales that are right."""

from dataclasses import replace
from itertools import chain

from layerproof.checkpoint.recipe import Recipe
from layerproof.formats.matrices import whole
from layerproof.formats.weight import Format, Weight
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.content import Content
from layerproof.repair.copy.edits import Edits, new_tensor
from layerproof.repair.encoding import require_ordinary
from layerproof.repair.protocol import Mend, Steps, mends, one_by_one
from layerproof.repair.quantiser_scales import made_scales, partners_scales
from layerproof.repair.values import sample_of, sqnr_db
from layerproof.stages.projections.limits import BY_RECIPE

GAIN_WITHIN = 0.015  # of rounding to nearest, whose own gain is 0.99 to 1.00


@mends(
    "global-scale-off",
    "global-scale-inverted",
    "bad-global-scale",
    "absurd-scale",
    "missing-scale",
    "index-mismatch",
    needs_measurements=True,
)
def from_the_source(context: RepairContext, names: list[str]) -> Steps:
    """Tries the scales that the quantiser could have given it. The codes stay, and with them any calibration."""
    trust, draft = context.trust, context.draft
    if context.source is None or trust.is_wrong:
        return iter(())
    limits = BY_RECIPE.get(trust.recipe, BY_RECIPE[Recipe.NEAREST])
    weights, lost = context.checkpoint.weights, _without_global_scales(context)
    rows_of_lost = context.rows_for({name: weight.shape for name, weight in lost.items()})

    def rescaled(name: str) -> Mend | None:
        matrix = lost.get(name) or context.matrices.get(name)
        if matrix is None or matrix.format is not Format.NVFP4:
            return None
        require_ordinary(matrix)
        assert matrix.global_scale is not None
        if trust.recipe in (Recipe.AWQ, Recipe.ROTATED):
            trust.require_the_same_basis(name)
        rows = rows_of_lost.get(name) or context.source_rows(name)
        theirs = sample_of(draft, rows)
        unscaled = sample_of(draft, (whole(replace(matrix, global_scale=None)),))  # at a global scale of 1
        for scale in chain(partners_scales(context, matrix), made_scales(context, matrix, rows)):
            ours = unscaled * matrix.multiplier(float(scale))
            gain = float((ours * theirs).sum() / theirs.square().sum())
            if abs(gain - 0.995) < GAIN_WITHIN and sqnr_db(ours, theirs) > limits.for_size(ours.numel()).sqnr_db:
                content = Content.of(scale)
                if name not in lost and content.equals(draft.content_of(matrix.global_scale)):
                    return None
                what = "Set the global scale under which its codes are the source's values."
                return Mend(what, [name], Edits(tensors={matrix.global_scale: content}), "from the source")
        return None

    owners = (name if name in weights or name in context.matrices else name.rpartition(".")[0] for name in names)
    return one_by_one(dict.fromkeys(owners), rescaled)


def _without_global_scales(context: RepairContext) -> dict[str, Weight]:
    """The matrices that lack nothing else, each with a new one."""
    found = {}
    for weight in context.checkpoint.weights.values():
        if weight.dialect and not weight.global_scale and weight.defect and len(weight.shape) == 2:
            spec = weight.dialect.spec
            name, shape = f"{weight.name}.{spec.suffixes.global_scale}", (1,) if spec.stores_divisors else ()
            found[weight.name] = replace(weight, global_scale=new_tensor(name, "F32", shape))
    return {name: weight for name, weight in found.items() if not weight.defect}
