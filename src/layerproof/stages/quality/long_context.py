"""Is there a fault that only a long context shows? Texts vary, so a suspect is held against a control."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from layerproof.checkpoint.description import CONFIG
from layerproof.core.errors import CannotRunError
from layerproof.core.findings import Finding, NotChecked, Rule
from layerproof.models.config_keys import flattened
from layerproof.stages.quality.context_length import LongestContext
from layerproof.stages.quality.loss import shown_perplexity
from layerproof.stages.quality.passes import Models, NoRoomError, has_length_dependent_rope
from layerproof.stages.quality.positions import Span, spans_of
from layerproof.stages.quality.text import SHORT_CONTEXT
from layerproof.stages.quality.ways import Way
from layerproof.streaming.divergence import Scores, runs_of
from layerproof.streaming.emulation import WEIGHTS_ONLY
from layerproof.streaming.plan import LoadPlan

LENGTH_KEY = "max_position_embeddings"
# As transformers names them once it has read a config.
POSITIONAL_KEYS = (
    "rope_parameters",
    "sliding_window",
    "layer_types",
    "attention_chunk_size",
    "no_rope_layers",
    "index_topk",
    LENGTH_KEY,  # which some kinds of RoPE compute with
)
FEWEST_RUNS = 3  # of tokens, that must be over a limit: one token whose routing flips can carry a mean
MAX_CONFIG_COST = 1.25  # KL over that of the same weights under the source's config. A harmless change gives 1.
# Against the same tokens after a short context. Healthy test models, trained on 64 tokens, reach 2.5 and 3 times.
MAX_KL_GROWTH = 4.0
MAX_PERPLEXITY_GROWTH = 5.0
NEGLIGIBLE_KL = 0.02  # less than NVFP4 costs any real model
ROUNDING_KL = 0.001  # what bf16 itself costs, so that a source is not held to a KL of exactly 0
SHOWN_CHARACTERS = 80

LONG_CONTEXT_LOSS = Rule(
    "long-context-loss",
    summary="The model's predictions get worse as its context grows, where its source's do not.",
    why="Short prompts look healthy, and so does the mean over a text, while long prompts get wrong answers.",
    hint="Check RoPE's theta and scaling and the sliding window in config.json, and then q_proj and k_proj.",
)


def long_context_loss(models: Models, longest: LongestContext, scores: Mapping[Way, Scores]) -> list[Finding]:
    """Runs a further pass only where there is something to explain."""
    return _changed_config(models, longest) or _growth(models, longest, scores)


def beyond_the_context(models: Models, context: int) -> list[NotChecked]:
    """A change that does nothing to the tokens that were measured may do so to later ones."""
    longest = models.plan.positions or math.inf
    if context >= longest or not (keys := [key for key in _changes(models) if key != LENGTH_KEY]):
        return []
    what = f"what the change of {keys[0]:.60} from the source's does past {context:,} tokens"
    return [NotChecked(what=what, why="raise quality.context")]


def _changes(models: Models) -> dict[str, str]:
    """By key, in words."""
    ours, theirs = _positional(models.plan), _positional(models.source_plan or models.plan)
    return {
        key: f"{key:.60} is {_shown(ours.get(key))} where the source's is {_shown(theirs.get(key))}"
        for key in ours | theirs
        if ours.get(key) != theirs.get(key)
    }


def _changed_config(models: Models, longest: LongestContext) -> list[Finding]:
    """The control is the checkpoint's own weights under the source's config."""
    changes = _changes(models)
    if not changes or models.source is None or models.source.params or models.shards.params:
        return []
    try:
        variant = replace(models.shards, files=models.source.files)  # tensors are found by their own paths
        [control] = models.scores(longest.windows, [WEIGHTS_ONLY], variant)
    except NoRoomError:
        raise
    except CannotRunError:  # the weights do not fit that config, as when experts were pruned
        return []
    kl, context = longest.measured.scores[WEIGHTS_ONLY].kl, longest.context
    pairs = {span: (span.of(kl, context), span.of(control.kl, context)) for span in spans_of(context)}
    worse = [span for span, (own, wanted) in pairs.items() if _exceeds(own, wanted, _with_config_cost)]
    if not worse:
        return []
    span = max(worse, key=lambda span: pairs[span][0].mean())
    own, wanted = (float(values.mean()) for values in pairs[span])
    message = (
        f"In {CONFIG}, {'; '.join(changes.values())}. At {span}, the mean KL divergence from the source is "
        f"{own:.3g} nats, and {wanted:.3g} with the same weights under the source's config."
    )
    hint = "Restore the source's value. If the change is meant, give a source that has it too."
    return [LONG_CONTEXT_LOSS.at(message, [CONFIG], measured=own, limit=_with_config_cost(wanted), hint=hint)]


def _with_config_cost(kl: float) -> float:
    return max(MAX_CONFIG_COST * kl, ROUNDING_KL)


def _growth(models: Models, longest: LongestContext, scores: Mapping[Way, Scores]) -> list[Finding]:
    """The control is the same tokens, cut into short windows. Without a source, the loss stands in for the KL."""
    context, max_kl = longest.context, models.settings.quality.max_kl
    figure: Callable[[Scores], np.ndarray] = (lambda each: each.kl) if models.source else (lambda each: each.loss)

    def allowed(short: float) -> float:
        if models.source is None:
            return short + math.log(MAX_PERPLEXITY_GROWTH)
        return max(min(MAX_KL_GROWTH * short, max(max_kl, 2 * short)), short + NEGLIGIBLE_KL)

    first, *later = spans_of(context)
    for way in (way for way in scores if way.judged):
        values = figure(scores[way])
        early = float(first.of(values, context).mean())
        span = max(later, key=lambda span: span.of(values, context).mean(), default=first)
        # Half the growth is enough to ask for the control, since the first tokens may be harder ones.
        has_grown = span.of(values, context).mean() > (early + allowed(early)) / 2
        # Such a RoPE spoils the first tokens of a long context too, and only a source would show that.
        may_be_hidden = bool(later) and models.source is None and has_length_dependent_rope(models.plan)
        if not (has_grown or may_be_hidden):
            continue
        span, windows = _short_windows(longest, span)
        own, control = span.of(values, context), figure(models.scores(windows, [way.emulation])[0])
        if _exceeds(own, control, allowed):
            short = float(control.mean())
            return [_grown(models, way, span, float(own.mean()), short, allowed(short))]
    return []


def _grown(models: Models, way: Way, span: Span, own: float, control: float, limit: float) -> Finding:
    figure = f"mean KL divergence from the source is {own:.3g} nats"
    if models.source is None:
        own, control, limit = (math.exp(min(loss, 700)) for loss in (own, control, limit))
        figure = f"perplexity is {shown_perplexity(own)}"
    message = f"{way}, the {figure} at {span}, and {control:.3g} on the same tokens after at most {SHORT_CONTEXT}."
    if models.source is None and (suspects := _suspect_keys(models.plan, span)):
        message += f" In {CONFIG}, {'; '.join(suspects)}."
    return LONG_CONTEXT_LOSS.at(message, measured=own, limit=limit)


def _suspect_keys(plan: LoadPlan, span: Span) -> list[str]:
    """With no source to compare with, what the config says that bears on this span, in words."""
    keys = _positional(plan)
    limits = ("sliding_window", "attention_chunk_size")
    named = [key for key in limits if isinstance(keys.get(key), int) and 0 < keys[key] < span.stop]
    named += [key for key in keys if key.endswith(("rope_theta", "rope_type", ".factor")) and keys[key] != "default"]
    return [f"{key:.60} is {_shown(keys[key])}" for key in named]


def _short_windows(longest: LongestContext, span: Span) -> tuple[Span, torch.Tensor]:
    """As much of the span as whole windows cover, and those windows. They predict the same tokens, in order."""
    length = min(SHORT_CONTEXT, span.stop - span.start)
    span = span._replace(stop=span.stop - (span.stop - span.start) % length)
    windows = longest.windows[:, span.start : span.stop + 1].unfold(1, length + 1, length).flatten(0, 1).clone()
    windows[:, : len(longest.start)] = windows.new_tensor(longest.start)
    return span, windows


def _exceeds(own: np.ndarray, control: np.ndarray, allowed: Callable[[float], float]) -> bool:
    over = [ours.mean() > allowed(theirs.mean()) for ours, theirs in zip(runs_of(own), runs_of(control), strict=True)]
    return bool(own.mean() > allowed(control.mean()) and sum(over) >= min(FEWEST_RUNS, len(over)))


def _positional(plan: LoadPlan) -> dict[str, Any]:
    config = plan.text_config
    return dict(flattened({key: getattr(config, key, None) for key in POSITIONAL_KEYS}))


def _shown(value: object) -> str:
    text = "absent" if value is None else str(value).removesuffix(".0")
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}..."
