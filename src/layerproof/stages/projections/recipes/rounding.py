"""Were the codes rounded to nearest, moved to cancel each other's errors, or moved by training?"""

from collections.abc import Sequence, Set

from layerproof.checkpoint.recipe import Recipe
from layerproof.stages.projections.measure.moves import Moves, moves_of
from layerproof.stages.projections.measure.sample import Sample

FEW_MOVED = 0.2  # AutoRound moves 4% to 11%. Above this, a column that GPTQ has spared always stands out.


def rounding_of(samples: Sequence[Sample], declared: Set[Recipe]) -> tuple[Recipe, Recipe]:
    """The recipe whose limits hold, and the one that shows. Training that moved few codes needs no looser limits."""
    found = [moves_of(sample) for sample in samples if sample.units is not None]
    moved = [moves for moves in found if moves.are_gradual]

    def is_common(alike: Sequence[Moves], share: float) -> bool:
        return len(alike) >= max(2, len(found) * share)

    if is_common([moves for moves in moved if moves.spare_a_column], 1 / 6):
        return Recipe.GPTQ, Recipe.GPTQ
    if Recipe.GPTQ in declared and is_common([moves for moves in moved if moves.share < FEW_MOVED], 1 / 3):
        return Recipe.GPTQ, Recipe.GPTQ
    if Recipe.TRAINED in declared and is_common(moved, 1 / 3):
        return Recipe.TRAINED, Recipe.TRAINED
    if is_common([moves for moves in moved if moves.are_adjacent], 1 / 2):
        return Recipe.TRAINED, Recipe.TRAINED
    drifted = [moves for moves in found if moves.share and moves.are_adjacent]
    return Recipe.NEAREST, Recipe.TRAINED if is_common(drifted, 1 / 8) else Recipe.NEAREST
