"""`layerproof diff`: what changed between two reports, and which of several exports is the best."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.text import Text

from layerproof.cli.output import print_lines, text_width
from layerproof.core.errors import UsageError
from layerproof.core.paths import expanded
from layerproof.report.comparison.changes import compare
from layerproof.report.comparison.side_by_side import has_figures, side_by_side
from layerproof.report.files import REPORT_JSON, load_report
from layerproof.report.history import runs_named, runs_of
from layerproof.report.terminal import diff_lines
from layerproof.report.wording import counted
from layerproof.sources import locate

RunName = Annotated[
    str,
    Parameter(help="A report.json, its folder, a run's name, MODEL for its latest run, or MODEL~1 for the one before."),
]


def diff(before: RunName, after: RunName, /, *others: Annotated[str, Parameter(help="More runs to rank.")]) -> int:
    """Rank runs by their distance from the source. Of two, also say what is new, worse or changed."""
    old, new, *_ = reports = [load_report(_find(run)) for run in (before, after, *others)]
    lines = [] if others else diff_lines(old, new, compare(old, new), text_width())
    if others or any(map(has_figures, reports)):
        lines += [Text()] * bool(lines) + side_by_side(reports, text_width())
    print_lines(lines)
    return 0


def _find(run: str) -> Path:
    unknown = UsageError(f"'{run}' is not a {REPORT_JSON}, a folder with one, a stored run, or a model that has one.")
    if not run:  # an unset variable in a script, which would pass for the working folder
        raise unknown
    with suppress(OSError):  # too long for a path
        path = expanded(run)
        if path.is_file() or (path / REPORT_JSON).is_file():
            return path
    model, back = (match[1], int(match[2])) if (match := re.fullmatch(r"(.+)~(\d{1,9})", run)) else (run, 0)
    if runs := runs_of(_model_id(model)):
        if back >= len(runs):
            raise UsageError(f"There is no {run}: {model} has {counted(len(runs), 'stored run')}.")
        return runs[back]
    named = runs_named(run)
    if len(named) > 1:
        raise UsageError(f"{len(named)} runs start with '{run}'. The latest is {named[0].name}: give more of the name.")
    if not named:
        raise unknown
    return named[0]


def _model_id(model: str) -> str:
    if model == "kernels":
        return ""
    try:
        return locate(model).id
    except UsageError:  # a folder that has been deleted still has its runs
        return model
