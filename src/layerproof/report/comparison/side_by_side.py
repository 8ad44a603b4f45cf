"""Several runs side by side, as lines for a terminal."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from layerproof.report.comparison.comparable import comparable_sets, why_not_comparable
from layerproof.report.comparison.standings import Standing, contrasts, standings
from layerproof.report.figures import kl_of, measured_on, top1_of, ways_of, weight_figures
from layerproof.report.headline import model_name, subject
from layerproof.report.record import Report
from layerproof.report.terminal import badge, wrapped
from layerproof.report.wording import visible, with_error


def has_figures(report: Report) -> bool:
    return any(weight_figures(report).values()) or bool(ways_of(report))


def side_by_side(reports: Sequence[Report], width: int) -> list[Text]:
    """A row for each run, the best first, and then a ranking for each way of serving."""
    names, sets = _names(reports), comparable_sets(reports)
    ranked = [standings(reports, positions) for positions in sets]
    order = [position for tables in ranked for position, _ in next(iter(tables.values()))]
    unmeasured = [position for position in range(len(reports)) if position not in order]
    paragraphs = [list(_overview([(names[position], reports[position]) for position in order + unmeasured]))]
    for positions, tables in zip(sets, ranked, strict=True):
        first = reports[positions[0]]
        assert first.source is not None
        lead = f"Against {model_name(first.source)}, on {measured_on(first)}."
        if positions is not sets[0]:
            reasons = (why_not_comparable(first, reports[other]) for other in sets[0])
            lead = f"Not comparable with the first ranking: they have {next(filter(None, reasons))}. {lead}"
        paragraphs.append(list(wrapped(lead, width, indent=0)))
        paragraphs += [list(_ranking(title, table, names, width)) for title, table in tables.items()]
    if unmeasured:
        listed = ", ".join(names[position] for position in unmeasured)
        paragraphs.append(list(wrapped(f"No KL divergence for {listed}: run `layerproof validate --source`.", width)))
    return [line for lines in paragraphs for line in (Text(), *lines)][1:]


def _names(reports: Sequence[Report]) -> list[str]:
    """Runs that would share a name are told apart by their places on the command line."""
    names = [subject(report) for report in reports]
    return [f"{name} (run {place})" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]


def _overview(runs: Sequence[tuple[str, Report]]) -> Iterator[Text]:
    figures = [weight_figures(report) for _, report in runs]
    labels = [label for label in figures[0] if any(each[label] for each in figures)]
    rows = [
        [badge(report.verdict.upper()), Text(name), *(Text(visible(each[label]) or "-") for label in labels)]
        for (name, report), each in zip(runs, figures, strict=True)
    ]
    return _aligned([[Text(label, "bold") for label in ("", "run", *labels)], *rows])


def _ranking(title: str, table: Standing, names: Sequence[str], width: int) -> Iterator[Text]:
    served = {way.name for _, way in table}
    yield Text(visible(title if len(served) > 1 or title in served else f"{title}, {min(served)}") + ":", "bold")
    rows = [
        [Text(f"  {rank}"), Text(names[position]), Text(f"KL {kl_of(way)}"), Text(f"top-1 {top1_of(way)}")]
        for rank, (position, way) in enumerate(table, 1)
    ]
    for above, (line, (_, way)) in enumerate(zip(_aligned(rows), table, strict=True)):
        yield line
        if len(served) > 1:
            yield from wrapped(f"with {way.name}", width, "     ", 7)
        if above:
            for label, style, each in zip(
                ("KL", "top-1"), ("+.3g", "+.1%"), contrasts(way, table[above - 1][1]), strict=True
            ):
                yield Text(
                    f"     {label} against {above}: {with_error(each.value, each.error, style)} ({each.reading})"
                )


def _aligned(rows: Sequence[Sequence[Text]]) -> Iterator[Text]:
    widths = [max(cell_len(cell.plain) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        line = Text("  ").join(cell + " " * (width - cell.cell_len) for cell, width in zip(row, widths, strict=True))
        line.rstrip()
        yield line
