"""Groups a text's tokens by how much context they were predicted from."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from layerproof.stages.quality.text import MIN_TOKENS, SHORT_CONTEXT


class Span(NamedTuple):
    start: int
    stop: int

    def __str__(self) -> str:
        return f"{self.start + 1:,} to {self.stop:,} tokens of context"

    def of(self, values: np.ndarray, context: int) -> np.ndarray:
        """From a figure for each token of windows that are `context` long."""
        return values.reshape(-1, context)[:, self.start : self.stop].flatten()


def spans_of(context: int) -> list[Span]:
    """Each is as long as all before it. The last takes in a remainder that is too short to have an error."""
    starts = (SHORT_CONTEXT << doublings for doublings in range(context.bit_length()))
    return [
        Span(*ends) for ends in pairwise([0, *(start for start in starts if start + MIN_TOKENS <= context), context])
    ]
