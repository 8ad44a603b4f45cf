"""Turns what the passes measured into the stage's metrics."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from layerproof.core.findings import NAMED_TENSORS
from layerproof.stages.quality.loss import perplexity_of
from layerproof.stages.quality.metrics import SpanMetrics, WayMetrics, WorstScale
from layerproof.stages.quality.passes import Measured
from layerproof.stages.quality.positions import spans_of
from layerproof.stages.quality.ranges import RangeStats
from layerproof.stages.quality.ways import Way
from layerproof.streaming.divergence import Estimate, Scores, mean_of, measure_divergence, runs_of


def prediction_figures(scores: Mapping[Way, Scores], measured: Measured, context: int) -> dict[str, Any]:
    """Fields of QualityMetrics. The first way is the weights alone."""
    has_source = measured.source is not None
    figures = {way: _figures(its_scores, has_source) for way, its_scores in scores.items()}
    fields = dict(next(iter(figures.values())))
    own = {way: {key: value for key, value in each.items() if "source" not in key} for way, each in figures.items()}
    if w4a4 := next((way for way in scores if way.emulation.fp4_activations), None):
        fields |= {f"w4a4_{key}": value for key, value in own[w4a4].items()}
    if measured.source and measured.source.has("floor"):
        fields |= _fields("noise_floor_kl", mean_of(measured.source.load("floor").numpy()))
    return fields | {"ways": [_way(way, scores[way], own[way], context, has_source) for way in scores]}


def scale_figures(measured: Measured) -> dict[str, Any]:
    inputs, elements = measured.inputs, sum(stats.elements for stats in measured.inputs)
    return {
        "input_scales_measured": len(inputs) or None,
        "inputs_clipped": sum(stats.clipped * stats.elements for stats in inputs) / elements if inputs else None,
        "inputs_flushed": sum(stats.flushed * stats.elements for stats in inputs) / elements if inputs else None,
        "worst_input_scales": _worst(inputs),
        "kv_scales_measured": len(measured.cache) or None,
        "worst_kv_scales": _worst(measured.cache),
    }


def _figures(scores: Scores, has_source: bool) -> dict[str, Any]:
    estimates = vars(measure_divergence(scores))
    names = estimates if has_source else ["perplexity"]
    return {key: value for name in names for key, value in _fields(name, estimates[name]).items()}


def _fields(name: str, estimate: Estimate) -> dict[str, Any]:
    return {name: estimate.value, f"{name}_se": estimate.error}


def _way(way: Way, scores: Scores, figures: dict[str, Any], context: int, has_source: bool) -> WayMetrics:
    return WayMetrics(
        name=str(way.emulation),
        targets=list(way.targets),
        judged=way.judged,
        **figures,
        by_position=[
            SpanMetrics(
                **span._asdict(),
                perplexity=perplexity_of(span.of(scores.loss, context)),
                **(_fields("mean_kl", mean_of(span.of(scores.kl, context))) if has_source else {}),
            )
            for span in spans_of(context)
        ],
        run_kl=_by_run(scores.kl) if has_source else None,
        run_top1=_by_run(scores.agrees) if has_source else None,
    )


def _by_run(values: np.ndarray) -> list[float]:
    return [float(f"{run.mean():.5g}") for run in runs_of(values)]


def _worst(ranges: list[RangeStats]) -> list[WorstScale] | None:
    ranked = sorted(ranges, key=lambda stats: max(stats.clip_error, stats.flush_error), reverse=True)[:NAMED_TENSORS]
    return [
        WorstScale(name=each.name, clipped=each.clipped, flushed=each.flushed, overshoot=each.overshoot)
        for each in ranked
    ] or None
