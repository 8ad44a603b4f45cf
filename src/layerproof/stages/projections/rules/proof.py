"""Where the checkpoint shows that it was rounded to nearest, is every code and block scale the one that gives?

No quantiser is taken at its word, and none is imitated. What a recipe or its arithmetic does, it does in many places,
and first of all to the values that lay near the boundary between two codes. A flipped bit does not care where it lay.
"""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter

from layerproof.checkpoint.recipe import Recipe
from layerproof.core.findings import Rule
from layerproof.formats.nvfp4.format import BLOCK
from layerproof.formats.weight import Format
from layerproof.stages.projections.job import Matrix
from layerproof.stages.projections.limits import MANY_NEAR_CODES
from layerproof.stages.projections.measurements import Blocks, Departures, Proof, Proved, WrongBlocks
from layerproof.stages.projections.rules import Measurements, TensorFault

# The share of departures that must be slight, for them to be the quantiser's own.
BY_ROUNDING = 1 / 3  # BF16 and light training leave nine in ten so, and flipped bits one in fifty
BY_SEARCH = 2 / 3  # a search leaves every code the nearest, and a flip of a scale's last bit does one time in five
MANY_BLOCKS = 16  # so many slight departures speak for their matrix, whatever the others show
FUSED_PART = 1 / 16  # smoothing may rescale only the rows of v in a fused qkv_proj, which are more than this
NONE = Departures()


def prove(measured: Measurements, recipe: Recipe) -> dict[str, Proved]:
    """By name. Each matrix is held to the strictest standard that the checkpoint does not break by habit."""
    tallied = [
        (matrix, each.comparison.proof)
        for matrix, each in measured
        if each.comparison and each.comparison.proof and each.values.is_valid
        if matrix.source[0].weight.format is not Format.NVFP4  # two exports of one model differ in a few whole blocks
    ]
    rounded = [(matrix, proof) for matrix, proof in tallied if not _is_reworked(matrix, proof)]
    by_columns = recipe is Recipe.AWQ or (recipe is Recipe.GPTQ and len(rounded) < len(tallied))
    rounded = [
        (matrix, proof) for matrix, proof in rounded if not _may_be_reworked(matrix, proof, by_columns=by_columns)
    ]
    witnesses = 2 if len(rounded) == len(tallied) > 1 else 1  # a recipe that shows elsewhere is one already
    everywhere = [proof.departures for _, proof in rounded if proof.departures != NONE]

    # In turn: are codes moved a little, or further? Are scales worked out in BF16, chosen from two, or searched for?
    def habit(all_of: str, grave: str, share: float) -> Callable[[Departures], bool]:
        return _habit(everywhere, attrgetter(f"{all_of}.total", f"{grave}.total"), share, witnesses)

    drifts, drifts_far = habit("inexact", "moved", BY_ROUNDING), habit("moved", "wide", BY_ROUNDING)
    casts_scales = habit("not_exactly_max", "not_max", BY_ROUNDING)
    avoids_max = habit("not_max", "inexact", BY_SEARCH)
    searches = habit("not_max_or_four", "inexact", BY_SEARCH)

    def wrong_scales(found: Departures) -> Blocks:
        if drifts(found) or searches(found):
            return Blocks()
        if avoids_max(found):
            return found.not_max_or_four
        return found.not_max if casts_scales(found) else found.not_exactly_max

    # A recipe that went far in only a few matrices casts no doubt on one that has no slight departure at all.
    is_local = sum(proof.near_codes >= MANY_BLOCKS for _, proof in tallied) < len(tallied) / 3
    proved = {}
    for matrix, proof in rounded:
        found, codes = proof.departures, math.prod(matrix.weight.shape) - proof.inexact_codes
        if not drifts(found):
            proved[matrix.name] = Proved(codes, _damage(found.inexact, wrong_scales(found)))
        elif not drifts_far(found) or (is_local and found.inexact.total == found.wide.total):
            proved[matrix.name] = Proved(codes, _damage(found.wide, Blocks()))
    return proved


def _is_reworked(matrix: Matrix, proof: Proof) -> bool:
    """Whether its codes were moved throughout, as a recipe moves them."""
    return proof.near_codes >= MANY_NEAR_CODES * math.prod(matrix.weight.shape)


def _may_be_reworked(matrix: Matrix, proof: Proof, *, by_columns: bool) -> bool:
    """GPTQ and smoothing may change whole columns at will, and a quantised source may not be the one that was read."""
    (rows, columns), blocks = matrix.weight.shape, proof.departures.inexact.total
    is_everywhere = blocks >= MANY_BLOCKS and (
        proof.inexact_rows > rows / 2 or blocks > FUSED_PART * rows * columns / BLOCK
    )
    return is_everywhere and (by_columns or matrix.source[0].weight.format is not Format.PLAIN)


def _habit(
    everywhere: Sequence[Departures], counts: Callable[[Departures], tuple[int, int]], share: float, witnesses: int
) -> Callable[[Departures], bool]:
    """Tells whether a matrix's departures of some kind are the quantiser's own.

    `counts` gives all of that kind, and the grave ones. The matrices vote, so that no one wreck can speak for the rest.
    """

    def slight(found: Departures) -> int:
        total, grave = counts(found)
        return total - grave if total - grave >= share * total else 0

    votes = [slight(found) > 0 for found in everywhere if counts(found)[0]]
    is_general = sum(votes) >= max(witnesses, share * len(votes))
    return lambda found: is_general or (found != NONE and slight(found) >= MANY_BLOCKS)


def _damage(codes: Blocks, scales: Blocks) -> WrongBlocks | None:
    """A wrong scale makes its block's codes look wrong, but a wrong code casts no doubt on the scale."""
    if not (codes.total or scales.total):
        return None
    blocks = max(codes.total, scales.total)
    scale_starts = scales.row, scales.column - scales.column % BLOCK
    if scales.total and (not codes.total or scale_starts <= (codes.row, codes.column)):
        return WrongBlocks(blocks, *scale_starts, is_scale=True)
    return WrongBlocks(blocks, codes.row, codes.column, is_scale=False)


DAMAGED_CODES = Rule(
    "damaged-codes",
    summary="The checkpoint was rounded to nearest, yet some code or block scale is not what that makes of the source.",
    why="No quantiser wrote it: bits changed afterwards, in memory, on a disk or on the way. More may follow.",
    hint="Copy or export it again, and test the machine that wrote it if this recurs.",
    repair="with --source",
)


def damaged_codes(name: str, damage: WrongBlocks) -> TensorFault:
    blocks = f"{damage.blocks:,} blocks that are" if damage.blocks > 1 else "a block that is"
    detail = f"has {blocks} not the source's rounded to nearest{where(damage)}"
    return TensorFault(DAMAGED_CODES, name, detail, damage.blocks, 0, damage.blocks)


def where(damage: WrongBlocks) -> str:
    """A sentence to follow a finding's detail."""
    return f". See {damage.place}" + " first" * (damage.blocks > 1)
