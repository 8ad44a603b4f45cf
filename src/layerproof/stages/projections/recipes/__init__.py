"""Tells from a sample of the weights how they were made, and so how like the source they should be.

A looser recipe needs its own signature. Being far from the source is never one, or damage would excuse itself. What the
checkpoint declares lowers the evidence that is asked for, and never stands in for it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from typing import Literal

import torch

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.recipe import Recipe, declared_recipes
from layerproof.io.reader import Reader
from layerproof.models.families import family_of
from layerproof.stages.projections.job import Matrix
from layerproof.stages.projections.measure.sample import SAMPLE_ROWS, Sample, read_sample
from layerproof.stages.projections.recipes.rotation import rotated_matrices
from layerproof.stages.projections.recipes.rounding import rounding_of
from layerproof.stages.projections.recipes.smoothing import has_offset_norms, is_smoothed, links_of

# The first rows of this many matrices: about 70 MB of a model 7,168 wide, however many layers and experts it has.
QUANTISED_SAMPLES, PLAIN_SAMPLES = 24, 8
MAX_ELEMENTS = 2**27  # a matrix that is stored transposed has to be read whole
MIN_SIDE = 16  # a smaller matrix shows no signature
GOLDEN_RATIO = 0.618034  # whose multiples spread evenly over a list, however few are taken

NAMES = {
    Recipe.ROTATED: "rotation",
    Recipe.AWQ: "smoothing",
    Recipe.GPTQ: "error compensation",
    Recipe.TRAINED: "further training",
    Recipe.NEAREST: "rounding to nearest",
}


@dataclass(frozen=True)
class Method:
    """How the weights were made."""

    recipe: Recipe  # whose limits hold for the matrices that are compared
    basis: Literal["weights", "declared", "settings"]
    names: tuple[str, ...]
    offset_norms: bool = False  # smoothing folds its factors into 1 + w
    rotated: frozenset[str] = field(default_factory=frozenset)  # matrices that cannot be compared


def find_method(checkpoint: Checkpoint, matrices: Sequence[Matrix], chosen: Recipe | None, reader: Reader) -> Method:
    declared = declared_recipes(checkpoint)
    compared = {matrix.role: matrix for matrix in matrices if matrix.source}
    samples = list(_samples(list(compared.values()), reader)) if chosen in (None, Recipe.AWQ) else []
    links = links_of(samples, compared, reader)
    offset_norms = has_offset_norms(family_of(checkpoint.text_config), links)
    stores_factors = any(matrix.weight.pre_quant_scale for matrix in matrices)
    if chosen is not None:
        rotated = frozenset(matrix.name for matrix in compared.values() if chosen is Recipe.ROTATED)
        return Method(chosen, "settings", (NAMES[chosen],), offset_norms, rotated)
    if not samples:
        claimed = declared | {Recipe.NEAREST, Recipe.AWQ if stores_factors else Recipe.NEAREST}
        recipe = Recipe.NEAREST if compared else next(recipe for recipe in NAMES if recipe in claimed)
        return Method(recipe, "declared", (NAMES[recipe],), offset_norms)

    rotated = rotated_matrices(checkpoint, samples, links, compared, reader)
    names = [NAMES[Recipe.ROTATED]] if rotated else []
    samples = [sample for sample in samples if sample.matrix.name not in rotated]
    if stores_factors or is_smoothed(samples, links, offset_norms, is_declared=Recipe.AWQ in declared):
        recipe, shown = Recipe.AWQ, Recipe.AWQ
    else:
        recipe, shown = rounding_of(samples, declared)
    return Method(recipe, "weights", (*names, *[NAMES[shown]] * bool(samples)), offset_norms, rotated)


def _samples(matrices: Sequence[Matrix], reader: Reader) -> Iterator[Sample]:
    """Of live projections, each kind in turn, from layers and experts all over the model."""
    projections = [
        matrix
        for matrix in matrices
        if matrix.role.layer is not None and matrix.is_learnt_weight and not matrix.role.is_router
        if min(matrix.weight.shape) >= MIN_SIDE
    ]
    quantised = islice(_spread([matrix for matrix in projections if not matrix.is_plain]), QUANTISED_SAMPLES)
    plain = islice(_spread([matrix for matrix in projections if matrix.is_plain]), PLAIN_SAMPLES)
    elements = 0
    for matrix in chain(quantised, plain):
        rows, columns = matrix.weight.shape
        is_whole = any(weight.transposed for weight in (matrix.weight, *(part.weight for part in matrix.source)))
        if is_whole and elements > MAX_ELEMENTS:
            continue
        elements += columns * (rows if is_whole else SAMPLE_ROWS)
        sample = read_sample(matrix, reader)
        if all(0 < torch.linalg.vector_norm(values) < torch.inf for values in (sample.ours, sample.theirs)):
            yield sample


def _spread(matrices: Sequence[Matrix]) -> Iterator[Matrix]:
    kinds = defaultdict(list)
    for matrix in matrices:
        kinds[matrix.role.stack != "layers", matrix.role.part].append(matrix)

    def scattered(start: int, kind: list[Matrix]) -> list[Matrix]:
        places = (int((start + step) * GOLDEN_RATIO % 1 * len(kind)) for step in range(QUANTISED_SAMPLES))
        return [kind[place] for place in dict.fromkeys(places)]

    turns = zip_longest(*(scattered(start, kinds[kind]) for start, kind in enumerate(sorted(kinds))))
    return (matrix for turn in turns for matrix in turn if matrix is not None)
