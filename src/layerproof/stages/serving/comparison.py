"""Is the server as near to exact arithmetic as a healthy one would be?

The reference is our fp32 pass with nothing rounded. The floor is how far from it our own bf16 pass lies when it rounds
what the server rounds. Two right implementations round differently, but by the same amount.
"""

from dataclasses import dataclass

import numpy as np

from layerproof.stages.serving.clients.client import ScoredText
from layerproof.stages.serving.passes import Distributions, Passes, Setup
from layerproof.streaming.divergence import Estimate, mean_of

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
    theirs, ours = server_kl(passes, setup), kl(passes.in_bf16(setup), reference)
    slack = NVFP4_SLACK if setup.emulation.fp4_activations else SLACK
    if setup.emulation.fp4_activations:  # if few layers round them, bf16 is much of the floor and keeps its own slack
        others = _mean(kl(passes.in_bf16(setup.unrounded), reference))
        slack = max(slack, SLACK * others / max(_mean(ours), others, LEAST_FLOOR))

    def band(name: str, tokens: np.ndarray) -> Band:
        floor = _mean(ours[tokens])
        limit = slack * max(floor, _mean(ours), LEAST_FLOOR) + STANDARD_ERRORS * _standard_error(ours[tokens], ours)
        return Band(name, int(tokens.sum()), _mean(theirs[tokens]), floor, limit)

    return Agreement([band(name, tokens) for name, tokens in _bands(passes.scores).items()])


def mean_over(band: Band, passes: Passes, divergences: np.ndarray) -> float:
    return _mean(divergences[_bands(passes.scores)[band.name]])


def server_kl(passes: Passes, setup: Setup) -> np.ndarray:
    """From the reference, for each token.

    A server whose logits are flat lists tokens that hold next to nothing, so the two would agree that the rest holds
    all. Where one token of our rest outweighs its whole list, the divergence of that token counts instead.
    """
    divergences, listed = kl(passes.server, passes.in_fp32(setup.unrounded)), passes.server[:, :-1]
    at_most = listed.min(1)  # what the server can have given to a token that it does not list
    ours = np.maximum(passes.likeliest_of_rest(setup.unrounded), at_most)
    overlooked = ours * np.log(ours / at_most) - ours + at_most
    return np.where(ours > 2 * listed.sum(1), np.maximum(divergences, overlooked), divergences)


def kl(one: Distributions, other: Distributions) -> np.ndarray:
    divergences: np.ndarray = (one * np.log(one / other)).sum(1).clip(min=0)
    return divergences


def share_of_change(
    seen: Distributions, before: Distributions, after: Distributions, beyond: Distributions | None = None
) -> Estimate:
    """How much of the change from `before` to `after` is in `seen`: 1 for all, and near 0 for an unrelated change.

    With `beyond`, it is how much more of it is in `seen` than in that.

    It is a least-squares slope, on the roots of the probabilities, where distances are those of small KL divergences.
    Each token's weight keeps a few that change much from deciding it.
    """
    change, found = np.sqrt(after) - np.sqrt(before), np.sqrt(seen) - np.sqrt(before if beyond is None else beyond)
    sizes = np.square(change).sum(1)
    if not sizes.any():
        return Estimate(0.0, 0.0)
    weights = 1 / (sizes + sizes.mean())
    shown, whole = weights * (change * found).sum(1), weights * sizes
    share = shown.sum() / whole.sum()
    return Estimate(float(share), float(np.linalg.norm(shown - share * whole) / whole.sum()))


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


def _standard_error(band: np.ndarray, whole: np.ndarray) -> float:
    """Our pass may be lucky throughout a short band, so its tokens' spread counts as no less than the whole text's."""
    band, whole = (np.minimum(each, _without_outliers(each).max()) for each in (band, whole))
    return max(mean_of(band).error, float(whole.std(ddof=1)) / len(band) ** 0.5)
