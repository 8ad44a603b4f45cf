"""The files of a report: writing them to a folder, and reading one back."""

import csv
import io
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from layerproof.core.errors import UsageError
from layerproof.report.brief import to_brief
from layerproof.report.details import ProjectionRow
from layerproof.report.html import to_html
from layerproof.report.junit import to_junit
from layerproof.report.record import Report
from layerproof.report.wording import figure, visible
from layerproof.store.home import write_atomically

REPORT_JSON = "report.json"
CSV_COLUMNS = tuple(ProjectionRow.model_fields)
# Where a formula would start: in the cell, or in a part of it once a spreadsheet has split it at another separator.
FORMULA_START = re.compile(r'^(?=[\s"]*[=+@-])|(?<=[,;|\s])(?="*[=+@-])')

# In the order of writing: should the disk fill up, the verdict is already on it.
_RENDERERS: dict[str, Callable[[Report], str]] = {
    REPORT_JSON: lambda report: report.model_dump_json(indent=2) + "\n",
    "junit.xml": to_junit,
    "report.html": to_html,
    "report.md": to_brief,
    "projections.csv": lambda report: to_csv(report.all_projections or report.projections),
}
FILE_NAMES = tuple(_RENDERERS)

# What tells each from another tool's file of the same name.
_SIGNATURES = {
    REPORT_JSON: rb'"schema_version": *\d+,\s*"verdict"',
    "junit.xml": rb'<testsuites name="layerproof"',
    "report.html": rb"<b>layerproof</b>",
    "report.md": rb"\A### .*\n\n.* Checked by layerproof\b",
    "projections.csv": rb"^name,.*,sqnr_db,",
}
SIGNATURE_BYTES = 2**16


def write_files(report: Report, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in FILE_NAMES:  # An earlier run's pass must not outlive a failure to write this run's files.
        (folder / name).unlink(missing_ok=True)
    for name, render in _RENDERERS.items():
        write_atomically(folder / name, render(report))


def remove_report(folder: Path | None) -> None:
    """Called as a run starts, so that an earlier PASS does not outlive its crash. Leaves other tools' files."""
    if folder is None:
        return
    for name in FILE_NAMES:
        with suppress(OSError):  # `require_writable` tells of such a folder
            if (folder / name).is_file() and _is_ours(folder / name):
                (folder / name).unlink()


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return re.search(_SIGNATURES[path.name], file.read(SIGNATURE_BYTES)) is not None


def require_writable(out: Path | None) -> None:
    """Refuses, before any long work, an `--out` that the report could not be written to. Creates nothing."""
    if out is None:
        return
    nearest = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
    try:
        if not nearest.is_dir():
            raise NotADirectoryError(None, f"{nearest} is not a folder")
        for name in FILE_NAMES:
            if (out / name).is_dir():
                raise IsADirectoryError(None, f"{out / name} is a folder")
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UsageError(f"Cannot write the report to {out}: {error.strerror}. Give --out another folder.") from None


def load_report(path: Path | str) -> Report:
    """`path` is a report.json or its folder. Of the projections, it holds those in `Report.projections`."""
    file = Path(path)
    try:
        if file.is_dir():
            file /= REPORT_JSON
        data = json.loads(file.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not valid JSON: {error}. Give a {REPORT_JSON} or its folder.") from None
    if not isinstance(data, dict) or "schema_version" not in data:
        raise UsageError(f"{file} is not a layerproof report: it has no schema_version.")
    if data["schema_version"] != Report.model_fields["schema_version"].default:
        raise UsageError(f"{file} has the format version {data['schema_version']!r}. Upgrade layerproof to read it.")
    try:
        return Report.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(f"{file} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None


def to_csv(rows: Iterable[ProjectionRow]) -> str:
    """A row for every projection, a column for every figure."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(CSV_COLUMNS)
    writer.writerows([_csv_cell(getattr(row, column)) for column in CSV_COLUMNS] for row in rows)
    return text.getvalue()


def _csv_cell(value: str | float | list[str] | None) -> str | int | None:
    if isinstance(value, float):
        return figure(value, ".9g")  # enough digits to tell any two float32 apart
    if isinstance(value, list):
        value = " ".join(value)
    if isinstance(value, str):
        # A spreadsheet runs a cell that starts like a formula, quoted or not; an apostrophe makes it text.
        return FORMULA_START.sub("'", visible(value))
    return value
