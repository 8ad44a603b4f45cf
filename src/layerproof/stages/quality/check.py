"""The quality stage, as the worker runs it."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from layerproof.checkpoint.description import Checkpoint
from layerproof.core.errors import CannotRunError
from layerproof.core.findings import NAMED_TENSORS, Finding, NotChecked, Rule, Violation
from layerproof.core.units import GB
from layerproof.models.names import role_of
from layerproof.report.record import Outcome
from layerproof.report.summaries import worst_layers
from layerproof.settings import Settings
from layerproof.settings.sections import QualitySettings
from layerproof.stages.quality import QualityMetrics, WorstInputScale
from layerproof.stages.quality.input_scales import clipping, flushing
from layerproof.stages.quality.passes import (
    SourceComparison,
    SourcePass,
    has_dynamic_inputs,
    measure,
    scaled_weights,
    source_key,
    source_pass,
)
from layerproof.stages.quality.text import MIN_TOKENS, WINDOW, cut_windows
from layerproof.streaming.divergence import Divergence
from layerproof.streaming.memory import CappedRun, Result, run_within_cap
from layerproof.streaming.model import StreamedModel
from layerproof.streaming.plan import LoadPlan, make_plan
from layerproof.streaming.skeleton import CannotStreamError
from layerproof.streaming.tokens import Tokens, has_tokenizer

LAYERS_NAMED = 3
# A quantised embedding is 0.1 from its source's, and one with a rotation folded in is 1.4.
SAME_BASIS_ERROR = 0.5


def evaluate_quality(
    device: torch.device, shards: Checkpoint, source: Checkpoint, text: str, cache: Path, settings: Settings
) -> Outcome:
    # Most CPUs multiply bf16 matrices many times slower than fp32 ones.
    plan = _loadable_plan("checkpoint", shards, settings, None if device.type == "cuda" else torch.float32)
    dtype = plan.model.config.dtype
    source_plan = _loadable_plan("source", source, settings, dtype)
    if _dimensions(plan) != _dimensions(source_plan):
        raise CannotRunError(f"the checkpoint has {_dimensions(plan)}, but --source has {_dimensions(source_plan)}")
    windows = _windows(text, next(filter(has_tokenizer, (shards, source)), None), plan, settings)
    scaled = scaled_weights(shards, plan)

    def stream(checkpoint: Checkpoint, window: int) -> StreamedModel:
        return StreamedModel(
            make_plan(checkpoint, settings.trust_remote_code, dtype), device, window=window, grouped=True
        )

    def run_source(window: int) -> SourcePass:
        return source_pass(cache, source_key(source, windows, device, dtype), windows, partial(stream, source, window))

    def run_checkpoint(window: int) -> SourceComparison:
        with stream(shards, window) as streamed:
            return measure(streamed, windows, source_run.result, scaled)

    source_run = _within_cap("source", device, settings.max_vram_gb, run_source)
    run = _within_cap("checkpoint", device, settings.max_vram_gb, run_checkpoint)
    measured, inputs = run.result, run.result.inputs

    layers = [plan.stored_name(plan.layers[layer.layer]) for layer in worst_layers(measured.drift)[:LAYERS_NAMED]]
    experts = list(dict.fromkeys(_expert_of(name) for name in measured.not_run if role_of(name).expert is not None))
    elements = sum(stats.elements for stats in inputs)
    worst = sorted(inputs, key=lambda stats: max(stats.clip_error, stats.flush_error), reverse=True)[:NAMED_TENSORS]
    return Outcome(
        findings=clipping(inputs) + flushing(inputs) + quality_loss(measured, plan, layers, settings.quality),
        not_checked=list(_not_checked(measured, scaled, experts, has_dynamic_inputs(shards, plan))),
        drift=measured.drift,
        metrics=QualityMetrics(
            tokens=windows[:, 1:].numel(),
            source_reused=source_run.result.reused,
            worst_layers=layers,
            **_fields(measured.weights_only, "") | _fields(measured.with_activations, "w4a4_"),
            input_scales_measured=len(inputs) or None,
            inputs_clipped=sum(stats.clipped * stats.elements for stats in inputs) / elements if inputs else None,
            inputs_flushed=sum(stats.flushed * stats.elements for stats in inputs) / elements if inputs else None,
            worst_input_scales=[WorstInputScale(**vars(stats)) for stats in worst] or None,
            experts_unreached=len(experts) or None,
            first_experts_unreached=experts[:NAMED_TENSORS] or None,
            peak_vram_gb=round(max(source_run.peak_bytes, run.peak_bytes) / GB, 4) if device.type == "cuda" else None,
        ),
    )


def _within_cap(side: str, device: torch.device, cap: float | None, run: Callable[[int], Result]) -> CappedRun[Result]:
    if done := run_within_cap(device, cap, run):
        return done
    if cap is None:
        raise CannotRunError(f"{device} has too little free memory for this text; lower quality.tokens")
    raise CannotRunError(
        f"the {side} ran out of memory on {device} under --max-vram-gb {cap:g}, even one weight at a time; "
        "raise --max-vram-gb or lower quality.tokens"
    )


def _loadable_plan(side: str, checkpoint: Checkpoint, settings: Settings, dtype: torch.dtype | None) -> LoadPlan:
    try:
        plan = make_plan(checkpoint, settings.trust_remote_code, dtype)
    except CannotStreamError as error:
        raise CannotRunError(f"the {side} cannot stream: {error}") from None
    for name, fault in plan.faults.items():
        raise CannotRunError(f"the {side} cannot be run: {name} {fault}")
    return plan


def _dimensions(plan: LoadPlan) -> str:
    return f"{len(plan.layers)} layers of width {plan.model.get_input_embeddings().embedding_dim}"


def _windows(text: str, tokenised: Checkpoint | None, plan: LoadPlan, settings: Settings) -> torch.Tensor:
    if tokenised is None:
        raise CannotRunError("neither the checkpoint nor the source has a tokenizer")
    tokens = Tokens(tokenised, plan.vocabulary, settings.trust_remote_code)
    ids = tokens.encode(text)
    if len(ids) < MIN_TOKENS:
        raise CannotRunError(f"the text is {len(ids)} tokens long, and quality needs at least {MIN_TOKENS}")
    longest = getattr(plan.model.config.get_text_config(), "max_position_embeddings", None) or WINDOW
    return torch.tensor(cut_windows(ids, tokens.start(), settings.quality.tokens, longest))


QUALITY_LOSS = Rule(
    "quality-loss",
    summary="The model's predictions, or one layer's outputs, are too far from its source's.",
    why="Healthy NVFP4 moves them by a few tenths of a nat at most. Far beyond that, it is another model.",
    hint="Start with the layers named, and check that --source is the model that was quantised.",
)


def quality_loss(
    measured: SourceComparison, plan: LoadPlan, worst: list[str], limits: QualitySettings
) -> list[Finding]:
    """The first of these that is too far off: predictions, predictions with quantised activations, any one layer."""
    findings = list(_losses(measured.weights_only, "With quantised weights alone", worst, limits))
    if not findings and measured.with_activations is not None:
        findings = list(_losses(measured.with_activations, "With activations quantised too", [], limits))
    if findings or measured.embedding_error > SAME_BASIS_ERROR:
        return findings
    # A ruined layer may hardly move predictions that were unsure already, or that later layers set right.
    errors = {plan.stored_name(plan.layers[layer.layer]): layer.own_error for layer in measured.drift}
    limit = limits.max_layer_error
    return QUALITY_LOSS.over(
        Violation(name, f"is {error:.0%} off the source's output when given its input", error, limit, badness=error)
        for name, error in errors.items()
        if error > limit
    )


def _losses(divergence: Divergence, how: str, layers: list[str], limits: QualitySettings) -> Iterator[Finding]:
    kl, agreement = divergence.mean_kl.value, divergence.top1_agreement.value
    message = (
        f"{how}, the mean KL divergence from the source is {kl:.3g} nats, and the first choice is the source's at "
        f"{agreement:.0%} of tokens."
    )
    message += f" The layers that add most error: {', '.join(layers)}." if layers else ""
    hint = None if layers else "The weights are sound. Calibrate the input scales again, or serve the weights alone."
    if not kl <= limits.max_kl:
        finite = kl if math.isfinite(kl) else None
        yield QUALITY_LOSS.at(message, layers, count=1, measured=finite, limit=limits.max_kl, hint=hint)
    elif limits.min_top1_agreement is not None and agreement < limits.min_top1_agreement:
        yield QUALITY_LOSS.at(message, layers, count=1, measured=agreement, limit=limits.min_top1_agreement, hint=hint)


def _fields(divergence: Divergence | None, prefix: str) -> dict[str, Any]:
    """Its estimates as fields of QualityMetrics. The source's perplexity is the same in both passes."""
    return {
        (name if name.startswith("source") else prefix + name) + suffix: value
        for name, estimate in (vars(divergence) if divergence else {}).items()
        for suffix, value in (("", estimate.value), ("_se", estimate.error))
    }


def _not_checked(
    measured: SourceComparison, scaled: set[str], experts: list[str], dynamic: bool
) -> Iterator[NotChecked]:
    if dynamic:
        why = "their global scales are measured at run time, and layerproof rounds only with stored ones"
        yield NotChecked(what="quality with 4-bit activations", why=why)
    if measured.embedding_error > SAME_BASIS_ERROR:
        why = "the embeddings are far from the source's, as when a rotation is folded into the weights"
        yield NotChecked(what="each layer's own error", why=why)
    if experts:
        what = f"the quality and input scales of {len(experts):,} experts, such as {experts[0]}"
        yield NotChecked(what=what, why="the text never reached them (set quality.text and quality.tokens)")
    unrouted = (name for name in measured.not_run if role_of(name).expert is not None)
    if unseen := sorted(scaled.difference(unrouted, (stats.name for stats in measured.inputs))):
        what = f"{len(unseen):,} input scales, such as that of {unseen[0]}"
        yield NotChecked(what=what, why="their weights were not used on this text, or not in a plain product")


def _expert_of(weight: str) -> str:
    """`experts.3` of `experts.3.up_proj`, and of `experts.up_proj[3]`."""
    parent, _, leaf = weight.rpartition(".")
    return f"{parent}.{role_of(weight).expert}" if leaf.endswith("]") else parent
