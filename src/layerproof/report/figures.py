"""The few figures by which an export is chosen: its size, its recipe, and how far it is from its source."""

import math
from contextlib import suppress
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, TypeAdapter, ValidationError
from rich.filesize import decimal

from layerproof.core.stages import Stage
from layerproof.report.record import Report
from layerproof.report.wording import figure, format_value, with_error

REAL_ERRORS = 2  # chance alone gives a larger difference about one time in twenty

# A report from before `ways` has these two, under these prefixes.
_RELEASED_WAYS = {"weights only": "", "NVFP4 activations": "w4a4_"}

NullAsNaN = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]


class SpanFigures(BaseModel, frozen=True):
    """Of the tokens that were predicted from more than `start` tokens of context, and at most `stop`."""

    start: int
    stop: int
    perplexity: NullAsNaN
    mean_kl: NullAsNaN | None = None
    mean_kl_se: NullAsNaN | None = None


class WayFigures(BaseModel, frozen=True):
    """What a stored report says of one way of serving. Without a source, it has only perplexities."""

    name: str
    targets: list[str] = []
    judged: bool = True
    perplexity: NullAsNaN = math.nan
    by_position: list[SpanFigures] = []
    mean_kl: NullAsNaN = math.nan
    mean_kl_se: NullAsNaN = math.nan
    top1_agreement: NullAsNaN = math.nan
    top1_agreement_se: NullAsNaN = math.nan
    run_kl: list[NullAsNaN] = []  # for each run of about 32 tokens
    run_top1: list[NullAsNaN] = []


_WAYS = TypeAdapter(list[WayFigures])


def all_ways(report: Report) -> list[WayFigures]:
    """The ways of serving that quality measured. The weights alone come first."""
    metrics = report.metrics(Stage.QUALITY)
    released = [
        {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)} | {"name": name}
        for name, prefix in _RELEASED_WAYS.items()
        if f"{prefix}mean_kl" in metrics
    ]
    with suppress(ValidationError):
        return _WAYS.validate_python(metrics.get("ways", released))
    return []


def ways_of(report: Report) -> list[WayFigures]:
    """Those that were measured against a source."""
    return [way for way in all_ways(report) if report.source and "mean_kl" in way.model_fields_set]


def weight_figures(report: Report) -> dict[str, str]:
    """By their labels. One that the run did not measure is empty."""
    size = report.metric(Stage.STRUCTURE, "bytes")
    formats = report.metrics(Stage.STRUCTURE).get("weights")
    quantised = sorted(set(formats) - {"plain"}) or ["plain"] if isinstance(formats, dict) else []
    projections = report.metrics(Stage.PROJECTIONS)
    median, worst = (report.metric(Stage.PROJECTIONS, f"{which}_sqnr_db") for which in ("median", "worst"))
    return {
        "size": decimal(int(size), precision=2) if size and math.isfinite(size) else "",
        "format": "+".join(quantised),
        "recipe": format_value(projections.get("made_by") or projections.get("recipe", "")),
        "median SQNR": "" if median is None else f"{figure(median, '.1f')} dB",
        "worst SQNR": "" if worst is None else f"{figure(worst, '.1f')} dB",
    }


def kl_of(way: WayFigures) -> str:
    return with_error(way.mean_kl, way.mean_kl_se)


def top1_of(way: WayFigures) -> str:
    return with_error(way.top1_agreement, way.top1_agreement_se, ".1%")


def measured_on(report: Report) -> str:
    """`1,024 tokens, in contexts of 256`"""
    tokens, context = (report.metric(Stage.QUALITY, key) for key in ("tokens", "context"))
    return f"{figure(tokens, ',.0f')} tokens" + (f", in contexts of {figure(context, ',.0f')}" if context else "")
