"""Is the server as near to exact arithmetic as a healthy one would be?

The reference is our fp32 pass with nothing rounded. The floor is how far from it our own bf16 pass lies when it rounds
what the server rounds. Two right implementations round differently, but by the same amount.
"""

from dataclasses import dataclass

import numpy as np

from layerproof.stages.serving.client import ScoredText
from layerproof.stages.serving.passes import Distributions, Passes, Setup
from layerproof.streaming.divergence import mean_of

# How many times the floor a healthy server may be. Kernels differ in where they round to 16 or 8 bits, but NVFP4's
# rounding is fixed by the format.
SLACK, NVFP4_SLACK = 3.0, 1.15
STANDARD_ERRORS = 3.0
LEAST_FLOOR = 1e-5  # where every prediction is sure, nothing else is left to measure
# A router's near tie can go either way and move one token far. So the worst few of each part are left out.
OUTLIERS, OUTLIER_SHARE = 3, 1 / 500
WHOLE = "the whole text"


@dataclass(frozen=True)
class Band:
    """Some of the tokens, with their mean KL divergence in nats."""

    name: str
    tokens: int
    kl: float
    floor: float
    limit: float


@dataclass(frozen=True)
class Agreement:
    bands: list[Band]  # the whole text first

    @property
    def whole(self) -> Band:
        return self.bands[0]

    @property
    def over_limit(self) -> list[Band]:
        return [band for band in self.bands if not band.kl <= band.limit]

    @property
    def telling(self) -> Band:
        """The band to quote."""
        return next(iter(self.over_limit), self.whole)


def compare(passes: Passes, setup: Setup) -> Agreement:
    reference = passes.in_fp32(setup.unrounded)
    theirs, ours = kl(passes.server, reference), kl(passes.in_bf16(setup), reference)
    slack = NVFP4_SLACK if setup.emulation.fp4_activations else SLACK
    if setup.emulation.fp4_activations:  # they may be few, and then the other rounding counts too
        others = _mean(kl(passes.in_bf16(setup.unrounded), reference))
        slack = max(slack, SLACK * others / max(_mean(ours), others, LEAST_FLOOR))

    def band(name: str, tokens: np.ndarray) -> Band:
        floor = _mean(ours[tokens])
        error = mean_of(np.minimum(ours[tokens], _without_outliers(ours[tokens]).max())).error
        limit = slack * max(floor, _mean(ours), LEAST_FLOOR) + STANDARD_ERRORS * error
        return Band(name, int(tokens.sum()), _mean(theirs[tokens]), floor, limit)

    return Agreement([band(name, tokens) for name, tokens in _bands(passes.scores).items()])


def distance(passes: Passes, one: Distributions, other: Distributions, band: Band) -> float:
    """The mean KL divergence over the tokens of `band`."""
    return _mean(kl(one, other)[_bands(passes.scores)[band.name]])


def kl(one: Distributions, other: Distributions) -> np.ndarray:
    divergences: np.ndarray = (one * np.log(one / other)).sum(1).clip(min=0)
    return divergences


def share_of_change(seen: Distributions, before: Distributions, after: Distributions) -> float:
    """How much of the change from `before` to `after` is in `seen`: 1 for all, and near 0 for an unrelated change.

    It is a least-squares slope, on the roots of the probabilities, where distances are those of small KL divergences.
    Each token's weight keeps a few that change much from deciding it.
    """
    change, found = np.sqrt(after) - np.sqrt(before), np.sqrt(seen) - np.sqrt(before)
    sizes = np.square(change).sum(1)
    if not sizes.any():
        return 0.0
    weights = 1 / (sizes + sizes.mean())
    return float(weights @ (change * found).sum(1) / (weights @ sizes))


def _bands(scores: ScoredText) -> dict[str, np.ndarray]:
    """A fault of long contexts, or of the kernels that decode, would be diluted in the whole."""
    rows, length, _ = scores.ids.shape
    seen = np.tile(np.arange(1, length + 1), rows)  # how many tokens each prediction follows
    is_prompt = seen <= scores.prompt_length
    return {
        WHOLE: seen > 0,
        "the first quarter of the prompt": seen <= scores.prompt_length / 4,
        "the last quarter of the prompt": is_prompt & (seen > scores.prompt_length * 3 / 4),
        "decoding": ~is_prompt,
    }


def _without_outliers(divergences: np.ndarray) -> np.ndarray:
    return np.sort(divergences)[: -OUTLIERS - int(len(divergences) * OUTLIER_SHARE)]


def _mean(divergences: np.ndarray) -> float:
    return float(_without_outliers(divergences).mean())
