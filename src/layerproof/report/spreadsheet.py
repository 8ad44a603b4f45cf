"""projections.csv: a row for every projection, a column for every figure."""

import csv
import io
from collections.abc import Iterable

from layerproof.report.details import ProjectionRow
from layerproof.report.wording import figure, visible

COLUMNS = tuple(ProjectionRow.model_fields)
FORMULA_STARTS = ("=", "+", "-", "@")


def to_csv(rows: Iterable[ProjectionRow]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows([_cell(getattr(row, column)) for column in COLUMNS] for row in rows)
    return text.getvalue()


def _cell(value: str | float | list[str] | None) -> str | int | None:
    if isinstance(value, float):
        return figure(value, ".9g")  # enough digits to tell any two float32 apart
    if isinstance(value, list):
        value = " ".join(value)
    if isinstance(value, str):
        value = visible(value)
        # A spreadsheet runs a cell that starts like a formula, quoted or not; an apostrophe makes it text.
        return f"'{value}" if value.lstrip().startswith(FORMULA_STARTS) else value
    return value
