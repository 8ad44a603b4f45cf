"""The quality stage, as the worker runs it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from blake3 import blake3

from layerproof.checkpoint.description import Checkpoint
from layerproof.core.findings import NAMED_TENSORS, Finding, NotChecked
from layerproof.core.units import GB
from layerproof.formats.weight import Format
from layerproof.models.names import role_of
from layerproof.report.summaries import worst_layers
from layerproof.settings import Settings
from layerproof.stages.quality import QualityOutcome
from layerproof.stages.quality.advice import NO_ROOM, advise
from layerproof.stages.quality.context_length import Longest, measure_longest, sample_windows
from layerproof.stages.quality.figures import prediction_figures, scale_figures
from layerproof.stages.quality.input_scales import clipping, flushing
from layerproof.stages.quality.kv_scales import kv_clipping, kv_flushing
from layerproof.stages.quality.long_context import LONG_CONTEXT_LOSS, beyond_the_context, long_context_loss
from layerproof.stages.quality.loss import baseline_loss, predicts_nothing, quality_loss, ruined_layers
from layerproof.stages.quality.metrics import QualityMetrics
from layerproof.stages.quality.nibble_order import swapped_nibbles
from layerproof.stages.quality.passes import Measured, Models
from layerproof.stages.quality.sliding_window import harmful_window
from layerproof.stages.quality.ways import Way, ways_to_measure
from layerproof.streaming.divergence import Scores
from layerproof.streaming.emulation import Quantisation

LAYERS_NAMED = 3
# A quantised embedding is 0.1 from its source's, and one with a rotation folded in is 1.4.
SAME_BASIS_ERROR = 0.5


def evaluate_quality(
    device: torch.device, shards: Checkpoint, source: Checkpoint | None, text: str, cache: Path, settings: Settings
) -> QualityOutcome:
    models = Models(device, shards, source, cache, settings)
    ways = ways_to_measure(models.quantisation, models.plan, settings.targets)
    longest = measure_longest(models, text, [way.emulation for way in ways])
    measured, windows, plan = longest.measured, longest.windows, models.plan
    scores = {way: measured.scores[way.emulation] for way in ways}

    drift = measured.drift.layers() if measured.drift else []
    own_errors = {plan.stored_name(plan.layers[layer.layer]): layer.own_error for layer in worst_layers(drift)}
    if source:
        scales, losses = _against_the_source(models, longest, scores, own_errors)
    else:
        scales, losses = _without_a_source(models, longest, scores)

    unseen = _unseen_scales(measured, models.quantisation)
    experts = _unreached_experts(measured, unseen)
    advice = advise(models, windows, scores)
    return QualityOutcome(
        findings=scales + losses,
        not_checked=[
            *longest.not_checked,
            *([] if losses else beyond_the_context(models, longest.context)),
            *_not_checked(measured, models.quantisation, experts, unseen),
        ],
        drift=drift,
        advice=advice,
        lacked_memory=longest.lacked_memory or (advice is not None and advice.reason == NO_ROOM),
        metrics=QualityMetrics(
            tokens=windows[:, 1:].numel(),
            context=longest.context,
            tokens_digest=blake3(str(windows.tolist()).encode()).hexdigest(16),
            source_reused=measured.source.reused if measured.source else None,
            worst_layers=list(own_errors)[:LAYERS_NAMED] or None,
            baseline_perplexity=None if source else math.exp(baseline_loss(windows, plan.vocabulary)),
            **prediction_figures(scores, measured, longest.context),
            **scale_figures(measured),
            experts_unreached=len(experts) or None,
            first_experts_unreached=experts[:NAMED_TENSORS] or None,
            peak_vram_gb=round(models.peak_bytes / GB, 4) if device.type == "cuda" else None,
        ),
    )


def _against_the_source(
    models: Models, longest: Longest, scores: Mapping[Way, Scores], own_errors: Mapping[str, float]
) -> tuple[list[Finding], list[Finding]]:
    """The findings about stored scales, and those about the predictions."""
    limits, source, drift = models.settings.quality, models.source, longest.measured.drift
    assert source and drift
    scales = _scale_findings(longest.measured, scores)
    losses = quality_loss(scores, list(own_errors)[:LAYERS_NAMED], limits)
    if not any(finding.severity == "error" for finding in scales):  # which would explain it
        losses = _joined(losses, long_context_loss(models, longest, scores))
    is_rotated = drift.embedding_error > SAME_BASIS_ERROR
    if not losses and not is_rotated:
        losses = ruined_layers(own_errors, limits.max_layer_error)
    # The projections stage finds swapped nibbles, unless the source is in another basis or may share the fault.
    if not losses and (is_rotated or any(weight.format is Format.NVFP4 for weight in source.weights.values())):
        losses = swapped_nibbles(models, sample_windows(models, longest))
    return scales, losses


def _without_a_source(
    models: Models, longest: Longest, scores: Mapping[Way, Scores]
) -> tuple[list[Finding], list[Finding]]:
    if swapped := swapped_nibbles(models, sample_windows(models, longest)):
        return [], swapped  # no scale is held against a broken model's activations
    scales, losses = _scale_findings(longest.measured, scores), _guessing(models, longest, scores)
    if not any(finding.severity == "error" for finding in scales):
        losses = _joined(losses, harmful_window(models, longest) or long_context_loss(models, longest, scores))
    return scales, losses


def _guessing(models: Models, longest: Longest, scores: Mapping[Way, Scores]) -> list[Finding]:
    """If the model does predict short windows of the built-in text, the fault is in the user's, or in the length."""
    vocabulary = models.plan.vocabulary
    findings = predicts_nothing(scores, baseline_loss(longest.windows, vocabulary), longest.context)
    if not findings or findings[0].measured is None:  # None is NaN
        return findings
    sample = sample_windows(models, longest)
    control = dict(zip(scores, models.scores(sample, [way.emulation for way in scores]), strict=True))
    if predicts_nothing(control, baseline_loss(sample, vocabulary), sample.shape[1] - 1):
        return findings
    if models.settings.quality.text is None:
        hint = f"It does predict the text in short windows. {LONG_CONTEXT_LOSS.hint}"
        return [findings[0].model_copy(update={"hint": hint})]
    hint = "It does predict the built-in text, so quality.text may be of a kind that it never learnt. Give --source."
    return [findings[0].model_copy(update={"severity": "warning", "hint": hint})]


def _joined(losses: list[Finding], causes: list[Finding]) -> list[Finding]:
    """Where a fault of long contexts breaks the limit on the mean too, it is that finding's cause."""
    match losses, causes:
        case [loss], [cause] if loss.severity == "error":
            told = {"message": f"{loss.message} {cause.message}", "hint": cause.hint}
            return [loss.model_copy(update=told | {"tensors": cause.tensors + loss.tensors})]
    return causes or losses


def _scale_findings(measured: Measured, ways: Iterable[Way]) -> list[Finding]:
    """An input scale that no target uses is at most a warning."""
    judged = [way.emulation for way in ways if way.judged]
    used = [stats for stats in measured.inputs if any(each.rounds(stats.quantiser.rounding) for each in judged)]
    names = {stats.name for stats in used}
    unused = [stats for stats in measured.inputs if stats.name not in names]
    warnings = [finding.model_copy(update={"severity": "warning"}) for finding in clipping(unused) + flushing(unused)]
    return clipping(used) + flushing(used) + warnings + kv_clipping(measured.cache) + kv_flushing(measured.cache)


def _not_checked(
    measured: Measured, quantisation: Quantisation, experts: list[str], unseen: list[str]
) -> Iterator[NotChecked]:
    if measured.source is None:
        why = "there is no model to compare with (give --source)"
        yield NotChecked(what="the KL divergence from the source", why=why)
    elif not measured.source.has("floor"):
        yield NotChecked(what="the noise floor", why="there was no room for the source in two precisions at once")
    if measured.drift and measured.drift.embedding_error > SAME_BASIS_ERROR:
        why = "the embeddings are far from the source's, as when a rotation is folded into the weights"
        yield NotChecked(what="each layer's own error", why=why)
    if (declared := quantisation.declared_kv_cache) and not measured.emulated_cache:
        is_known = quantisation.as_declared().kv_cache is not None
        why = "layerproof cannot emulate " + ("this model's cache" if is_known else "that format")
        yield NotChecked(what=f"quality with the {declared[:40]} KV cache, and its scales", why=why)
    if experts:
        what = f"the quality and input scales of {len(experts):,} experts, such as {experts[0]}"
        yield NotChecked(what=what, why="the text never reached them (set quality.text and quality.tokens)")
    unreached = set(experts)
    if unseen := [name for name in unseen if _expert_of(name) not in unreached]:
        what = f"{len(unseen):,} input scales, such as that of {unseen[0]}"
        yield NotChecked(what=what, why="their weights were not used on this text, or not in a plain product")


def _unseen_scales(measured: Measured, quantisation: Quantisation) -> list[str]:
    scaled = {name for name, quantiser in quantisation.inputs.items() if quantiser.scale is not None}
    return sorted(scaled.difference(stats.name for stats in measured.inputs))


def _unreached_experts(measured: Measured, unseen: list[str]) -> list[str]:
    """Those that no pass ran, and those that the pass which measures scales did not, though it ran their peers."""
    seen = {role_of(stats.name)._replace(expert=None) for stats in measured.inputs}
    missed = (name for name in unseen if role_of(name)._replace(expert=None) in seen)
    names = (name for name in (*measured.not_run, *missed) if role_of(name).expert is not None)
    return list(dict.fromkeys(map(_expert_of, names)))


def _expert_of(weight: str) -> str:
    """`experts.3` of `experts.3.up_proj`, and of `experts.up_proj[3]`."""
    parent, _, leaf = weight.rpartition(".")
    return f"{parent}.{role_of(weight).expert}" if leaf.endswith("]") else parent
