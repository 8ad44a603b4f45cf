"""Quality for each way of serving: the headline, and the tables."""

from contextlib import suppress

from pydantic import BaseModel, TypeAdapter, ValidationError

from layerproof.core.stages import Stage
from layerproof.report.document import Block, Inline, Line, Table
from layerproof.report.figures import NullAsNaN, kl_of, measured_on, top1_of, ways_of
from layerproof.report.record import Report
from layerproof.report.wording import figure, with_error


class _SpanFigures(BaseModel):
    start: int
    stop: int
    perplexity: NullAsNaN
    mean_kl: NullAsNaN | None = None
    mean_kl_se: NullAsNaN | None = None


class _Perplexities(BaseModel):
    """What a way of serving has even without a source."""

    name: str
    targets: list[str]
    judged: bool
    perplexity: NullAsNaN
    by_position: list[_SpanFigures]


def summarise_ways(report: Report) -> list[str]:
    """The targets' ways. With no target, the first and the last: the weights alone, and all that can be rounded."""
    texts = {
        way.name: f"mean KL {figure(way.mean_kl, '.3g')}, top-1 agreement {figure(way.top1_agreement, '.1%')}"
        for way in ways_of(report)
    }
    ways = [way for way in _perplexities(report) if way.judged]
    if len(ways) > 2 and not ways[0].targets and not ways[-1].targets:
        ways = [ways[0], ways[-1]]
    parts = [
        texts.get(way.name, f"perplexity {figure(way.perplexity, ',.1f')}")
        + (f" ({', '.join(way.targets) or way.name})" if way.targets or len(ways) > 1 else "")
        for way in ways
    ]
    context = report.metric(Stage.QUALITY, "context")
    return parts + [f"context {figure(context, ',.0f')}"] * bool(context)


def ways_of_serving(report: Report) -> list[Block]:
    """Empty for a report from before `ways`."""
    if not (ways := _perplexities(report)):
        return []
    compared = {way.name: [kl_of(way), top1_of(way)] for way in ways_of(report)}
    columns = ["served with", "by", *(["mean KL", "top-1 agreement"] if compared else []), "perplexity"]
    rows: list[list[Inline]] = [
        [way.name, ", ".join(way.targets), *compared.get(way.name, ()), figure(way.perplexity, ",.1f")] for way in ways
    ]
    blocks: list[Block] = [Line(f"Measured on {measured_on(report)}.", _yardstick(report)), Table(columns, rows)]
    if len(ways[0].by_position) > 1:
        by_span = zip(*(way.by_position for way in ways), strict=False)
        rows = [[f"{spans[0].start + 1:,} to {spans[0].stop:,}", *map(_span, spans)] for spans in by_span]
        what = "Mean KL" if compared else "Perplexity"
        blocks += [Line(f"{what} by position:"), Table(["tokens of context", *(way.name for way in ways)], rows)]
    return blocks


def _yardstick(report: Report) -> str:
    if (floor := report.metric(Stage.QUALITY, "noise_floor_kl")) is not None:
        return f"The noise floor, the source against itself in another precision, is a KL of {figure(floor, '.2g')}."
    if (baseline := report.metric(Stage.QUALITY, "baseline_perplexity")) is not None:
        return f"A guess from how often each token occurs has a perplexity of {figure(baseline, ',.1f')}."
    return ""


def _span(span: _SpanFigures) -> str:
    return figure(span.perplexity, ",.1f") if span.mean_kl is None else with_error(span.mean_kl, span.mean_kl_se)


def _perplexities(report: Report) -> list[_Perplexities]:
    with suppress(ValidationError):
        return TypeAdapter(list[_Perplexities]).validate_python(report.metrics(Stage.QUALITY).get("ways", []))
    return []
