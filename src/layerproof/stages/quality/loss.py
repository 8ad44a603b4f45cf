"""Are the predictions too far from the source's or, without one, no better than a guess?"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from layerproof.core.findings import Finding, Rule, Violation
from layerproof.settings.sections import QualitySettings
from layerproof.stages.quality.positions import spans_of
from layerproof.stages.quality.ways import Way
from layerproof.streaming.divergence import Estimate, Scores, mean_of
from layerproof.streaming.emulation import WEIGHTS_ONLY


class Loss(NamedTuple):
    findings: list[Finding]  # one or none
    in_weights: bool = False  # the weights alone show it, so no input or KV scale is its cause


QUALITY_LOSS = Rule(
    "quality-loss",
    summary="The model's predictions, or one layer's outputs, are too far from its source's.",
    why="Healthy NVFP4 moves them by a few tenths of a nat at most. Far beyond that, it is another model.",
    hint="Start with the layers named, and check that --source is the model that was quantised.",
)


def quality_loss(scores: Mapping[Way, Scores], worst_layers: list[str], limits: QualitySettings) -> Loss:
    """For the first way that is judged and breaks a limit."""
    broken = {way: breach for way, its_scores in scores.items() if (breach := _breach(its_scores, limits))}
    way = next((way for way in broken if way.judged), None)
    if way is None:
        return Loss([])
    message = (
        f"{way}, the mean KL divergence from the source is {scores[way].kl.mean():.3g} nats, and the first choice is "
        f"the source's at {scores[way].agrees.mean():.0%} of tokens."
    )
    measured, limit = broken[way]
    if any(each.emulation == WEIGHTS_ONLY for each in broken):
        message += f" The layers that add most error: {', '.join(worst_layers)}."
        return Loss([QUALITY_LOSS.at(message, worst_layers, count=1, measured=measured, limit=limit)], in_weights=True)
    return Loss([QUALITY_LOSS.at(message, measured=measured, limit=limit, hint=_mend_the_scales(way))])


def _breach(scores: Scores, limits: QualitySettings) -> tuple[float | None, float] | None:
    """What was measured, and the limit that it breaks."""
    kl, agreement = float(scores.kl.mean()), float(scores.agrees.mean())
    if not kl <= limits.max_kl:
        return kl if math.isfinite(kl) else None, limits.max_kl
    if limits.min_top1_agreement is not None and agreement < limits.min_top1_agreement:
        return agreement, limits.min_top1_agreement
    return None


def ruined_layers(own_errors: Mapping[str, float], limit: float) -> list[Finding]:
    """A ruined layer may hardly move predictions that were unsure already, or that later layers set right."""
    return QUALITY_LOSS.over(
        Violation(name, f"is {error:.0%} off the source's output when given its input", error, limit, badness=error)
        for name, error in own_errors.items()
        if error > limit
    )


def _mend_the_scales(way: Way) -> str:
    emulation = way.emulation
    if emulation.shared_scales or emulation.shared_expert_scales:
        return "Export again with one scale for each fused group. Under their own scales, the weights pass."
    kinds = ["input"] * (emulation.fp4_activations or emulation.fp8_activations) + ["KV"] * bool(emulation.kv_cache)
    return f"Calibrate the {' and '.join(kinds)} scales again, or serve the weights alone, which pass."


CLEAR_BY = 3.0  # standard errors

PREDICTS_NOTHING = Rule(
    "predicts-nothing",
    summary="The model predicts a text no better than a guess from how often each token occurs in it.",
    why="Any trained language model does far better. Swapped nibbles, swizzled scales and weights under the wrong "
    "names all leave every value plausible, and the model talking nonsense.",
    hint="Give --source, which finds the tensors at fault. Suspect swapped nibbles, swizzled block scales, or another "
    "model's tokenizer.",
)


def baseline_loss(windows: torch.Tensor, vocabulary: int) -> float:
    """In nats a token: the entropy of the text's own counts, which no guess that ignores the context can beat.

    A text of very few different tokens is hard to beat, so this is at least half of what knowing nothing costs.
    """
    shares = windows[:, 1:].unique(return_counts=True)[1].numpy() / windows[:, 1:].numel()
    return max(float(-(shares * np.log(shares)).sum()), math.log(vocabulary) / 2)


def predicts_nothing(scores: Mapping[Way, Scores], baseline: float, context: int) -> Loss:
    """Judged where the model does best, since many are lost in a long context. A near miss is a warning."""
    best = {way: _at_its_best(its_scores.loss, context) for way, its_scores in scores.items()}
    useless = [way for way, loss in best.items() if not loss.value < baseline]
    clearly = [way for way in useless if not best[way].value - CLEAR_BY * best[way].error < baseline]
    way = next((way for way in (*clearly, *useless) if way.judged), None)
    if way is None:
        return Loss([])
    perplexity, limit = perplexity_of(scores[way].loss), math.exp(baseline)
    finding = PREDICTS_NOTHING.at(
        f"{way}, the perplexity is {shown_perplexity(perplexity)}, where guessing by each token's frequency gives "
        f"{limit:,.1f}.",
        measured=perplexity if math.isfinite(perplexity) else None,
        limit=limit,
        severity="error" if way in clearly else "warning",
        hint=None if useless[0].emulation == WEIGHTS_ONLY else _mend_the_scales(way),
    )
    return Loss([finding], in_weights=any(each.emulation == WEIGHTS_ONLY for each in (way, *clearly)))


def _at_its_best(loss: np.ndarray, context: int) -> Estimate:
    """NaN anywhere is NaN."""
    if not np.isfinite(loss).all():
        return Estimate(math.nan, math.nan)
    return min((mean_of(span.of(loss, context)) for span in spans_of(context)), key=lambda each: each.value)


def perplexity_of(loss: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(loss.mean()))


def shown_perplexity(perplexity: float) -> str:
    """A ruined model's can have hundreds of digits."""
    return f"{perplexity:,.1f}" if perplexity < 1e9 else f"{perplexity:.2g}"
