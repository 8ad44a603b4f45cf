"""Limits that both measuring and judging use. The healthy figures are those of tests/checkpoints and SmolLM2."""

import functools
import math
from dataclasses import dataclass, replace

from layerproof.checkpoint.recipe import Recipe
from layerproof.formats.weight import Format


@dataclass(frozen=True)
class Limits:
    sqnr_db: float
    worst_row_db: float
    gain_below: float
    gain_above: float
    judge_blocks: bool = False

    def for_size(self, elements: int) -> "Limits":
        """A small matrix's figures are partly luck. Allow four standard errors of rounding noise of a tenth."""
        gain, decibels = 4 * 0.1 / math.sqrt(elements), 4 * 6 / math.sqrt(elements)
        return replace(
            self,
            sqnr_db=round(self.sqnr_db - decibels, 1),
            gain_below=self.gain_below + gain,
            gain_above=self.gain_above + gain,
        )


BY_RECIPE = {
    # Healthy: 19.9 to 21.3 dB, no row under 17 dB, gain 0.99 to 1.00. Swizzled scales give 3 to 11 dB.
    Recipe.NEAREST: Limits(sqnr_db=18, worst_row_db=10, gain_below=0.02, gain_above=0.02, judge_blocks=True),
    # Healthy: down to 14.3 dB and rows of 10.5 dB. A zeroed row is at 0 dB.
    Recipe.GPTQ: Limits(sqnr_db=11, worst_row_db=4, gain_below=0.03, gain_above=0.03),
    # Always taking the worse of a value's two neighbours gives 12 dB, and choosing between them at random 17.5 dB.
    Recipe.TRAINED: Limits(sqnr_db=16, worst_row_db=10, gain_below=0.03, gain_above=0.03, judge_blocks=True),
    # Once rows and columns are fitted: down to 15.9 dB, or 13.9 dB with clipping, which can only lower the gain.
    Recipe.AWQ: Limits(sqnr_db=11, worst_row_db=4, gain_below=0.12, gain_above=0.05),
}

# Trained matrices stay under 100, and norms and biases under a few thousand. GPT-2 stores a mask of -1e4.
ABSURD_IN_MATRIX, ABSURD_IN_VECTOR = 1e4, 1e6

# Rounding to nearest leaves any block above 13 dB. A doubled scale leaves it at 0 dB and a halved one at 6 dB.
WORST_BLOCK_DB = 8
# A search for scales clips on purpose. auto-round's leaves a gain of 0.976 with every code the nearest.
LEAST_CLIPPED_GAIN = 0.95
# Of a matrix's codes, those that have just crossed the boundary to another. A recipe that moves over 2% of the codes
# leaves 2% to 4% so, and flipped bits a twentieth of their own share.
MANY_NEAR_CODES = 0.015
# Of a matrix's blocks, the share whose largest code is under 3. GPTQ leaves about one in 10,000.
SOME_FAINT_BLOCKS, MANY_FAINT_BLOCKS, MIN_FAINT_BLOCKS = 0.001, 0.01, 4


@functools.lru_cache(maxsize=1024)
def limits_for(recipe: Recipe, format: Format, source_format: Format, elements: int) -> Limits:
    return _for_formats(recipe, format, source_format).for_size(elements)


def _for_formats(recipe: Recipe, format: Format, source_format: Format) -> Limits:
    limits = BY_RECIPE[recipe]
    if recipe is Recipe.NEAREST and format.spec.nearest_sqnr_db is not None:
        return replace(limits, sqnr_db=format.spec.nearest_sqnr_db)
    gain = max(format.spec.least_gain_tolerance, source_format.spec.least_gain_tolerance)
    return replace(
        limits,
        sqnr_db=min(limits.sqnr_db, format.spec.loosest_sqnr_db, source_format.spec.loosest_sqnr_db),
        gain_below=max(limits.gain_below, gain),
        gain_above=max(limits.gain_above, gain),
    )
