"""Tables of whatever a stage measured, for the sections that show them."""

from collections.abc import Mapping, Sequence

from pydantic import JsonValue

from layerproof.core.stages import Stage
from layerproof.report.document import Block, Figure, Inline, Line, Name, Table
from layerproof.report.record import Report
from layerproof.report.wording import figure, flattened, format_value


def metric_tables(report: Report, name: Stage) -> list[Block]:
    """One table of single values and standard errors, and one for each list of records."""
    stage = report.stage(name)
    values: list[list[Inline]] = []
    lists: list[Block] = []
    metrics = dict(flattened(stage.metrics if stage else {}))
    metrics.pop("ways", None)  # which have tables of their own
    standard_errors = {key: metrics.pop(f"{key}_se") for key in list(metrics) if f"{key}_se" in metrics}
    for key, value in metrics.items():
        if isinstance(value, list) and (records := [item for item in value if isinstance(item, dict) and item]):
            lists += [Line(Name(key)), _records_table(records)]
        elif key in standard_errors:
            values.append([Name(key), f"{format_value(value)} ± {format_value(standard_errors[key])}"])
        else:
            values.append([Name(key), format_value(value)])
    return [Table(["metric", "value"], values), *lists] if values else lists


def number(value: float | None, style: str = "") -> Figure:
    return Figure(figure(value, style), value)


def _cell(value: JsonValue) -> Inline:
    return number(value) if isinstance(value, int | float) and not isinstance(value, bool) else format_value(value)


def _records_table(records: Sequence[Mapping[str, JsonValue]]) -> Table:
    rows = [dict(flattened(record)) for record in records]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return Table(columns, [["" if row.get(key) is None else _cell(row[key]) for key in columns] for row in rows])
