"""The very number that a quantiser stores as a global scale, to the last bit, and the one that a matrix should have."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice

import torch

from layerproof.formats.matrices import Rows
from layerproof.formats.nvfp4.format import FULL_RANGE, MAX_CODE
from layerproof.formats.weight import Format, Weight
from layerproof.repair.context import RepairContext
from layerproof.repair.encoding import torch_dtype
from layerproof.repair.values import amax_of

RANGES = (FULL_RANGE, MAX_CODE * 256)  # the second is that of ModelOpt's 4-over-6
NARROW = (torch.bfloat16, torch.float16)
CLIPPED_BY = 1.01  # llmcompressor rounds a global scale to BF16, and so may clip the largest value by this much
LOOSE_BY = 4  # a global scale may leave this much of its range unused: 4-over-6 does, and so may a fused partner


def scales_for(amax: float, *, divisor: bool) -> Iterator[torch.Tensor]:
    """In fp32, the usual one first. Quantisers differ in the order of their roundings."""
    wide = torch.tensor(amax or FULL_RANGE)
    for full in RANGES:
        if not divisor:
            yield wide / full
            continue
        yield from ((full / wide.to(dtype)).float() for dtype in NARROW)  # llmcompressor works in the model's dtype
        yield from (1 / (wide / full), full / wide, torch.tensor(full) / wide)


def is_formed(scale: float, *, divisor: bool) -> bool:
    """Whether it is what some 16-bit magnitude gives. Of other fp32 numbers, about one in a thousand is."""
    stored = torch.tensor(scale)
    if divisor and any(stored.to(dtype).float() == stored for dtype in NARROW):
        return True
    implied = (full / stored if divisor else full * stored for full in RANGES)
    magnitudes = {float(amax.to(dtype)) for amax in implied for dtype in NARROW}
    return any(form == stored for amax in magnitudes for form in scales_for(amax, divisor=divisor))


def reciprocals(scale: float) -> list[float]:
    """The fp32 numbers whose reciprocal it is, the nearest first. Two may share one."""
    stored = torch.tensor(scale)
    nearest = 1 / stored
    beside = [nearest.nextafter(torch.tensor(towards)) for towards in (0.0, torch.inf)]
    return [float(nearest), *(float(each) for each in beside if 1 / each == stored)]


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


def fitting_scale(context: RepairContext, matrix: Weight, rows: tuple[Rows, ...]) -> torch.Tensor:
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
