"""Does config.json have a sliding window that the model was not trained with? It then predicts better without."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from layerproof.checkpoint.description import CONFIG
from layerproof.core.findings import Finding
from layerproof.stages.quality.context_length import LongestContext
from layerproof.stages.quality.long_context import LONG_CONTEXT_LOSS
from layerproof.stages.quality.loss import CLEAR_BY, perplexity_of, shown_perplexity
from layerproof.stages.quality.passes import Models
from layerproof.stages.quality.positions import Span
from layerproof.stages.quality.text import MIN_TOKENS
from layerproof.streaming.divergence import mean_of
from layerproof.streaming.emulation import WEIGHTS_ONLY
from layerproof.streaming.emulation.kv_cache import caching_modules
from layerproof.streaming.model import StreamedModel

# Perplexity over that with no window. A model that was trained with its window gains next to nothing by losing it.
MAX_WINDOW_COST = 1.25


def harmful_window(models: Models, longest: LongestContext) -> list[Finding]:
    """For a run with no source. Sparse attention is left out, since its window is a part of its design."""
    window, context = getattr(models.plan.text_config, "sliding_window", None), longest.context
    if not (isinstance(window, int) and 0 < window <= context - MIN_TOKENS and caching_modules(models.plan)):
        return []
    [control] = models.scores_under(longest.windows, [partial(_widened, context)])
    span = Span(window, context)
    own, unwindowed = (span.of(scores.loss, context) for scores in (longest.measured.scores[WEIGHTS_ONLY], control))
    gain = mean_of(own - unwindowed)
    if not gain.value > max(CLEAR_BY * gain.error, math.log(MAX_WINDOW_COST)):
        return []
    measured, wanted = perplexity_of(own), perplexity_of(unwindowed)
    message = (
        f"In {CONFIG}, sliding_window is {window}. At {span}, the perplexity is {shown_perplexity(measured)}, and "
        f"{shown_perplexity(wanted)} with no window."
    )
    hint = "Restore the sliding_window of the model that was quantised, which may have none."
    return [LONG_CONTEXT_LOSS.at(message, [CONFIG], measured=measured, limit=MAX_WINDOW_COST * wanted, hint=hint)]


@contextmanager
def _widened(context: int, streamed: StreamedModel) -> Iterator[None]:
    """Masks are made from the config, and some attention modules keep a copy of the window."""
    owners = (streamed.config.get_text_config(), *(attention for _, attention in caching_modules(streamed.plan)))
    windows = [(owner, window) for owner in owners if (window := getattr(owner, "sliding_window", None))]
    for owner, _ in windows:
        owner.sliding_window = context + 1
    try:
        yield
    finally:
        for owner, window in windows:
            owner.sliding_window = window
