"""Finds why a weight is far from its source: undoes each known mistake on its first rows to see whether it then fits.

These checks need the tensors, so their rules are here, and a `Diagnosis` carries the rule's name to the host.
"""

import functools
import heapq
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from layerproof.checkpoint.recipe import Recipe
from layerproof.core.findings import Rule
from layerproof.formats.decoding import dense, packed
from layerproof.formats.matrices import Rows, cut, whole
from layerproof.formats.nvfp4.codec import decode
from layerproof.formats.nvfp4.format import BLOCK, TILE_COLUMNS, TILE_ROWS
from layerproof.formats.nvfp4.swizzle import unswizzle
from layerproof.formats.weight import Format, Weight
from layerproof.io.reader import Loaded, Reader
from layerproof.stages.projections.job import LayerJob, Matrix
from layerproof.stages.projections.limits import MANY_NEAR_CODES
from layerproof.stages.projections.measure.compare import row_sums, source_values
from layerproof.stages.projections.measure.moves import moves_of
from layerproof.stages.projections.measure.sample import SAMPLE_ROWS, read_sample
from layerproof.stages.projections.measure.summary import comparison
from layerproof.stages.projections.measurements import Comparison, Diagnosis
from layerproof.stages.structure.tensors.source_tensors import WEIGHT_TRANSPOSED

NIBBLES_SWAPPED = Rule(
    "nibbles-swapped",
    summary="The two codes in each byte are in the wrong order.",
    why="Engines take the even element from the low nibble, so every pair of inputs is exchanged.",
    hint="Pack the even element into the low nibble. ComfyUI-style exporters put it in the high one.",
    repair="with --source",
)
SCALES_SWIZZLED = Rule(
    "scales-swizzled",
    summary="The block scales are stored in the tensor cores' tiled order.",
    why="Engines swizzle while loading, so each block gets another block's scale.",
    hint="Export row-major scales (in ModelOpt, without enable_swizzle_layout).",
    repair="with --source",
)
WEIGHTS_EXCHANGED = Rule(
    "weights-exchanged",
    summary="A weight holds the values of another expert or projection of its layer.",
    why="The router picks one expert and gets another's output.",
    hint="Look at how the export splits fused matrices, and orders experts: sorted as text, 10 comes before 2.",
    repair="with --source",
)

# A weight of a loosely bounded recipe is diagnosed under this, so that no known fault hides above its limit.
DIAGNOSE_BELOW_DB = 14
SIGNATURE_ROWS = 2  # enough to tell which of a layer's experts a matrix most resembles
CLEAR_GAIN_DB = 1.0  # a right guess must beat the stored order by this much on the same rows
TWICE_ROUNDED_DB = 15  # a converter that made the mistake may also have quantised again, which costs 3 dB
GPTQ_WITNESSES = 4  # of a layer's matrices, those whose codes moved most
MAX_INEXACT = 0.15  # of the blocks; a global scale that is 2% off moves a code from the nearest in 40% of them

Guess = tuple[Rule, str, torch.Tensor, torch.Tensor]  # the rule, the remedy, our values, the source's


class Diagnoser:
    """Takes a layer's comparisons by the index of the matrix. One that is within its limits is not read again."""

    def __init__(
        self, job: LayerJob, compared: Mapping[int, Comparison], reader: Reader, *, recipe_is_set: bool
    ) -> None:
        self._job, self._compared, self._reader, self._recipe_is_set = job, compared, reader, recipe_is_set
        self._signatures = functools.cache(self._read_signatures)

    def explained(self) -> dict[int, Comparison]:
        return {index: self._explained(self._job.matrices[index], found) for index, found in self._compared.items()}

    def _explained(self, matrix: Matrix, found: Comparison) -> Comparison:
        if matrix.is_vector:
            return found
        limits = matrix.limits(self._job.recipe)
        is_off = bool(found.mismatches.total or found.gain < 1 - limits.gain_below) and limits.judge_blocks
        is_moved = found.proof and found.proof.near_codes and found.proof.inexact_rows > matrix.weight.shape[0] / 2
        if (is_off or found.sqnr_db < limits.sqnr_db) and is_moved and self._had_gptq:
            found = found._replace(recipe=Recipe.GPTQ)
        elif is_off and _has_the_nearest_codes(matrix, found):
            found = found._replace(clipped_on_purpose=True)
        diagnosis = self._diagnose(matrix, found)
        return found._replace(diagnosis=diagnosis) if diagnosis else found

    @functools.cached_property
    def _had_gptq(self) -> bool:
        """GPTQ may have been given so few layers that the plan's samples did not show it."""
        if self._recipe_is_set or self._job.recipe not in (Recipe.NEAREST, Recipe.TRAINED):
            return False
        shares = {}
        for index, found in self._compared.items():
            codes = math.prod(self._job.matrices[index].weight.shape)
            if found.proof and found.proof.near_codes >= MANY_NEAR_CODES * codes:
                shares[index] = found.proof.inexact_codes / codes
        witnesses = (self._job.matrices[index] for index in heapq.nlargest(GPTQ_WITNESSES, shares, shares.__getitem__))
        moves = (moves_of(read_sample(matrix, self._reader)) for matrix in witnesses)
        return any(each.are_gradual and each.spare_a_column for each in moves)

    def _diagnose(self, matrix: Matrix, found: Comparison) -> Diagnosis | None:
        limit = matrix.limits(found.recipe or self._job.recipe).sqnr_db
        far = max(limit, DIAGNOSE_BELOW_DB)
        if not (found.sqnr_db < far and found.rescaled_sqnr_db < far):
            return None
        [sample] = cut((whole(matrix.weight),), 0, SAMPLE_ROWS)
        loaded = self._reader.read(sample.weight.tensors)
        ours, theirs = dense(sample.weight, loaded)[sample.as_slice], self._first_rows(matrix.source, SAMPLE_ROWS)

        def sqnr(ours: torch.Tensor, theirs: torch.Tensor) -> float:
            sums = row_sums(sample.weight, loaded, ours, theirs, matrix.rescaling)
            return comparison(sums, ours.shape[1]).sqnr_db

        good_enough = max(min(limit, TWICE_ROUNDED_DB), sqnr(ours, theirs) + CLEAR_GAIN_DB)
        guesses = (
            _other_layouts(sample.weight, loaded, ours, theirs),
            self._transposed(matrix, ours, theirs),
            self._exchanged(matrix, ours),
        )
        for rule, remedy, mended, wanted in (guess for kind in guesses for guess in kind):
            if wanted.any() and (db := sqnr(mended, wanted)) >= good_enough:
                return Diagnosis(rule.name, remedy, db)
        return None

    def _transposed(self, matrix: Matrix, ours: torch.Tensor, theirs: torch.Tensor) -> Iterator[Guess]:
        """The source's [K, N] transpose, stored under the shape [N, K]. Both samples hold the corner compared."""
        rows = matrix.weight.shape[0]
        inputs = ours.numel() // rows
        if inputs and matrix.weight.pre_quant_scale is None:
            corner = ours.flatten()[: inputs * rows].view(inputs, rows)[:, : len(theirs)]
            yield WEIGHT_TRANSPOSED, "once transposed", corner.T.contiguous(), theirs[:, :inputs].contiguous()

    def _exchanged(self, matrix: Matrix, ours: torch.Tensor) -> Iterator[Guess]:
        others, signatures = self._signatures(matrix.weight.shape)
        likeness = torch.cosine_similarity(signatures, ours[:SIGNATURE_ROWS].flatten()[None])
        other = others[int(likeness.argmax())]
        if other is not matrix:
            remedy = f"against the source of {other.name}"
            yield WEIGHTS_EXCHANGED, remedy, ours, self._first_rows(other.source, SAMPLE_ROWS)

    def _read_signatures(self, shape: tuple[int, ...]) -> tuple[list[Matrix], torch.Tensor]:
        alike = [matrix for matrix in self._job.matrices if matrix.source and matrix.weight.shape == shape]
        return alike, torch.stack(
            [self._first_rows(matrix.source, SIGNATURE_ROWS).flatten().clone() for matrix in alike]
        )

    def _first_rows(self, source: tuple[Rows, ...], count: int) -> torch.Tensor:
        rows = cut(source, 0, count)
        return source_values(rows, self._reader.read(tensor for part in rows for tensor in part.weight.tensors))


def _has_the_nearest_codes(matrix: Matrix, found: Comparison) -> bool:
    """Then a low gain comes of a search for scales, which clips. Under a wrong global scale they would not be."""
    blocks = math.prod(matrix.weight.shape) / BLOCK
    return found.proof is not None and found.proof.departures.inexact.total <= MAX_INEXACT * blocks


def _other_layouts(weight: Weight, loaded: Loaded, ours: torch.Tensor, theirs: torch.Tensor) -> Iterator[Guess]:
    if weight.format is not Format.NVFP4:
        return
    stored = packed(weight, loaded).rows(0, SAMPLE_ROWS)
    low_rank = ours - decode(stored)  # SVDQuant's part, else zero
    swapped = replace(stored, codes=stored.codes >> 4 | stored.codes << 4)
    layouts = [(NIBBLES_SWAPPED, "with its nibbles swapped", swapped)]
    if len(stored.scales) == TILE_ROWS and stored.scales.shape[1] % TILE_COLUMNS == 0:
        scales = unswizzle(stored.scales)
        layouts += [
            (SCALES_SWIZZLED, "with its scales unswizzled", replace(stored, scales=scales)),
            (NIBBLES_SWAPPED, "with its nibbles swapped and scales unswizzled", replace(swapped, scales=scales)),
        ]
    for rule, remedy, layout in layouts:
        yield rule, remedy, decode(layout) + low_rank, theirs
