"""What quantisation cost, and in which layers."""

from collections.abc import Iterator

from rich.filesize import decimal

from layerproof.core.stages import Stage
from layerproof.core.units import GB
from layerproof.report.advice import TITLE, advice_blocks
from layerproof.report.charts.drift import drift_chart
from layerproof.report.details import Advice
from layerproof.report.document import Block, Figure, Folded, Heading, Inline, Line, Name, Picture, ReportSection, Table
from layerproof.report.figures import SpanFigures, all_ways, kl_of, measured_on, top1_of, ways_of
from layerproof.report.record import Report
from layerproof.report.sections.metrics import metric_tables
from layerproof.report.summaries import summarise_stage, worst_layers
from layerproof.report.wording import figure, with_error

LAYERS_NAMED = 3


def quality_section(report: Report) -> ReportSection | None:
    blocks = ways_of_serving(report)
    if worst := worst_layers(report.drift)[:LAYERS_NAMED]:
        named = ", ".join(f"layer {layer.layer} ({figure(layer.own_error, '.1%')})" for layer in worst)
        blocks.append(Picture(drift_chart(report.drift), f"The largest own errors: {named}."))
    if not blocks:
        return None
    if report.advice is not None:
        blocks += _advice(report.advice)
    if measured := metric_tables(report, Stage.QUALITY):
        blocks += [Heading("Measurements"), *measured]
    return ReportSection("quality", "Quality", summarise_stage(report, Stage.QUALITY), blocks)


def ways_of_serving(report: Report) -> list[Block]:
    if not (ways := all_ways(report)):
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


def _span(span: SpanFigures) -> str:
    return figure(span.perplexity, ",.1f") if span.mean_kl is None else with_error(span.mean_kl, span.mean_kl_se)


def _advice(advice: Advice) -> Iterator[Block]:
    yield Heading(TITLE)
    yield from advice_blocks(advice)
    if advice.ranking:
        yield Folded("The ranking, which is an estimate", [_ranking_table(advice)])


def _ranking_table(advice: Advice) -> Table:
    rows: list[list[Inline]] = []
    for group in advice.ranking:
        first, *others = group.modules
        rate = group.estimated_kl * GB / max(group.added_bytes, 1)
        rows.append(
            [
                Name(", ".join([first, *(name.rpartition(".")[2] for name in others)])),
                "yes" * (first in advice.modules),
                Figure(figure(rate, ".3g"), rate),
                Figure(figure(group.estimated_kl, ".2g"), group.estimated_kl),
                Figure(decimal(group.added_bytes), group.added_bytes),
            ]
        )
    return Table(["group", "kept", "KL per GB", "estimated KL", "adds"], rows).without_empty_columns()
