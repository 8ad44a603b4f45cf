"""Makes one weight anew from the source: in its own format, or unquantised."""

from layerproof.checkpoint.recipe import Recipe
from layerproof.formats.matrices import Rows, matrices
from layerproof.formats.weight import Format, Weight
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.edits import CannotMendError, Edits, new_tensor
from layerproof.repair.encoding import as_fp8, as_nvfp4, as_plain, require_ordinary
from layerproof.repair.protocol import Mend
from layerproof.repair.quantiser_scales import fitting_scale


def from_the_source(context: RepairContext, matrix: Weight, rows: tuple[Rows, ...]) -> Mend:
    """Fills a matrix's tensors, be they in the draft already or new."""
    if matrix.format is Format.PLAIN:
        return Mend("Copied from the source.", [matrix.name], as_plain(context.draft, matrix, rows), "from the source")
    if matrix.format is Format.NVFP4:
        require_ordinary(matrix)
        edits = as_nvfp4(context.draft, matrix, rows, fitting_scale(context, matrix, rows))
    elif matrix.format is Format.FP8:
        edits = as_fp8(context.draft, matrix, rows)
    else:
        raise CannotMendError(f"layerproof does not quantise to {matrix.format.upper()}.")
    what = "Quantised again from the source."
    if context.trust.recipe is not Recipe.NEAREST:
        made_by = "GPTQ" if context.trust.recipe is Recipe.GPTQ else "training or tuned rounding"
        what += f" It is rounded to nearest, so it lacks the calibration that {made_by} gave the other weights."
    return Mend(what, [matrix.name], edits, "from the source")


def unquantised(context: RepairContext, name: str, shape: tuple[int, ...], rows: tuple[Rows, ...]) -> Edits:
    """In the dtype of the model's embedding, in place of any tensors that the weight has."""
    require_plain_headers(context)
    embedding, old = context.structure.outer("embed_tokens"), context.checkpoint.weights.get(name)
    dtype = embedding.data.dtype if embedding and embedding.data and embedding.format is Format.PLAIN else "BF16"
    [matrix] = matrices(Weight(name, Format.PLAIN, data=new_tensor(f"{name}.weight", dtype, shape)))
    edits = as_plain(context.draft, matrix, rows)
    edits.dropped |= set(old.tensors if old else ())
    return edits


def require_plain_headers(context: RepairContext) -> None:
    for declaration in context.structure.schemes.declarations[:1]:
        if declaration.dialect and declaration.dialect.spec.metadata_fault:
            raise CannotMendError(f"{declaration.dialect} describes it in metadata, which layerproof does not write.")
