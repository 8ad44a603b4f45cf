"""Makes one weight anew from the source: in its own format, or unquantised."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice

import torch

from layerproof.checkpoint.recipe import Recipe
from layerproof.formats.matrices import Rows, matrices
from layerproof.formats.nvfp4.format import FULL_RANGE
from layerproof.formats.weight import Format, Weight
from layerproof.repair.context import RepairContext
from layerproof.repair.edits import CannotMendError, Edits, new_tensor
from layerproof.repair.encoding import amax_of, as_fp8, as_nvfp4, as_plain, require_ordinary, torch_dtype
from layerproof.repair.kind import Mend
from layerproof.repair.scale_forms import scales_for

CLIPPED_BY = 1.01  # llmcompressor rounds a global scale to BF16, and so may clip the largest value by this much
LOOSE_BY = 4  # a global scale may leave this much of its range unused: 4-over-6 does, and so may a fused partner


def from_the_source(context: RepairContext, matrix: Weight, rows: tuple[Rows, ...]) -> Mend:
    """Fills a matrix's tensors, be they in the draft already or new."""
    assert context.trust is not None
    if matrix.format is Format.PLAIN:
        return Mend("Copied from the source.", [matrix.name], as_plain(context.draft, matrix, rows), "from the source")
    if matrix.format is Format.NVFP4:
        require_ordinary(matrix)
        edits = as_nvfp4(context.draft, matrix, rows, _fitting_scale(context, matrix, rows))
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


def stored_scale(context: RepairContext, matrix: Weight) -> torch.Tensor:
    assert matrix.global_scale is not None
    return context.draft.load([matrix.global_scale])[matrix.global_scale].reshape(())


def made_scales(context: RepairContext, matrix: Weight, rows: tuple[Rows, ...]) -> Iterator[torch.Tensor]:
    """The global scale that this checkpoint's quantiser would give a matrix with its fused group, and by itself."""
    assert matrix.dialect and matrix.global_scale
    own, pairs = amax_of(context.draft, rows), context.structure.matching.pairs
    others = (
        amax_of(context.draft, pairs[each.name]) for each in context.fused_with(matrix.name) if each.name in pairs
    )
    for amax in dict.fromkeys((max([own, *others]), own)):
        forms = list(scales_for(amax, divisor=matrix.dialect.spec.stores_divisors))
        yield forms[_usual_form(context)].to(torch_dtype(matrix.global_scale))


def partners_scales(context: RepairContext, matrix: Weight) -> Iterator[torch.Tensor]:
    for partner in context.fused_with(matrix.name):
        if partner.dialect is matrix.dialect and partner.global_scale and partner.name not in context.faulty:
            assert matrix.global_scale is not None
            yield stored_scale(context, partner).to(torch_dtype(matrix.global_scale))


def _fitting_scale(context: RepairContext, matrix: Weight, rows: tuple[Rows, ...]) -> torch.Tensor:
    """Its fused group's if that is large enough, or else its own if that is, or else a new one."""
    amax = amax_of(context.draft, rows)

    def room(scale: torch.Tensor) -> float:
        return matrix.multiplier(float(scale)) * FULL_RANGE / amax if amax else 1.0

    shared = (scale for scale in partners_scales(context, matrix) if 1 / CLIPPED_BY < room(scale) < 256)
    own = [stored_scale(context, matrix)] if matrix.global_scale and matrix.global_scale.file else []
    kept = (scale for scale in own if 1 / CLIPPED_BY < room(scale) < LOOSE_BY and not context.fused_with(matrix.name))
    return next(chain(shared, kept, made_scales(context, matrix, rows)))


@lru_cache(maxsize=1)
def _usual_form(context: RepairContext) -> int:
    """Which of `scales_for` gives the scales of a few matrices. One that was doubled or halved still shows it."""
    pairs, votes = context.structure.matching.pairs, Counter[int]()
    nvfp4 = (each for each in context.matrices.values() if each.format is Format.NVFP4 and each.global_scale)
    healthy_first = sorted((each for each in nvfp4 if each.name in pairs), key=lambda each: each.name in context.faulty)
    for matrix in islice((each for each in healthy_first if not context.fused_with(each.name)), 4):
        assert matrix.dialect is not None
        forms = scales_for(amax_of(context.draft, pairs[matrix.name]), divisor=matrix.dialect.spec.stores_divisors)
        stored, _ = math.frexp(stored_scale(context, matrix))
        votes.update(number for number, form in enumerate(forms) if math.frexp(form)[0] == stored)
    return max(votes, key=votes.__getitem__, default=0)
