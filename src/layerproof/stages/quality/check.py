"""The quality stage, as the worker runs it."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from blake3 import blake3

from layerproof.checkpoint.description import Checkpoint
from layerproof.core.findings import NAMED_TENSORS, NotChecked
from layerproof.core.units import GB
from layerproof.models.names import role_of
from layerproof.report.summaries import worst_layers
from layerproof.settings import Settings
from layerproof.stages.quality import QualityOutcome
from layerproof.stages.quality.advice import NO_ROOM, advise
from layerproof.stages.quality.context_length import measure_longest
from layerproof.stages.quality.diagnosis import LAYERS_NAMED, diagnose
from layerproof.stages.quality.figures import prediction_figures, scale_figures
from layerproof.stages.quality.loss import baseline_loss
from layerproof.stages.quality.metrics import QualityMetrics
from layerproof.stages.quality.passes import Measured, Models
from layerproof.stages.quality.ways import ways_to_measure
from layerproof.streaming.emulation import Quantisation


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
    findings, not_judged = diagnose(models, longest, scores, own_errors)

    unseen = _unseen_scales(measured, models.quantisation)
    experts = _unreached_experts(measured, unseen)
    advice = advise(models, windows, scores)
    return QualityOutcome(
        findings=findings,
        not_checked=[
            *longest.not_checked,
            *not_judged,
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


def _not_checked(
    measured: Measured, quantisation: Quantisation, experts: list[str], unseen: list[str]
) -> Iterator[NotChecked]:
    if measured.source is None:
        why = "there is no model to compare with (give --source)"
        yield NotChecked(what="the KL divergence from the source", why=why)
    elif not measured.source.has("floor"):
        yield NotChecked(what="the noise floor", why="there was no room for the source in two precisions at once")
    if measured.drift and measured.drift.is_in_another_basis:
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
