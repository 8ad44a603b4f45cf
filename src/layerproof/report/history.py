"""Every run's report is kept under LAYERPROOF_HOME, in a folder for its model."""

import contextlib
import logging
import re
from collections.abc import Callable
from datetime import UTC
from pathlib import Path
from string import digits

from layerproof.core.errors import UsageError
from layerproof.report.comparison.changes import compare, stages_run
from layerproof.report.files import load_report, write_files
from layerproof.report.headline import model_key
from layerproof.report.record import Report
from layerproof.report.wording import visible
from layerproof.store.home import home

log = logging.getLogger(__name__)

# How far back to look for a pass that checked as much as this run.
PASSES_SEARCHED = 50


def keep(report: Report, out: Path | None) -> Path | None:
    """Names the run, compares it with the last pass, and writes its files under the home and to `out`.

    Returns the folder to show the user, or None if neither could be written. A failed write is only logged, because
    the caller has yet to show a verdict that may have taken hours.
    """
    if (baseline := last_pass(report)) is not None:
        report.changes = compare(baseline, report)
    report.run = f"{report.finished_at.astimezone(UTC):%Y%m%d-%H%M%S-%f}-{report.verdict}"
    written = None
    for folder in filter(None, (_reports_folder() / model_key(report.model.id) / report.run, out)):
        try:
            write_files(report, folder)
            written = folder
        except Exception as error:
            cause = error.strerror if isinstance(error, OSError) and error.strerror else repr(error)
            log.warning("The report could not be written to %s: %s.", visible(str(folder)), cause)
    return written


def last_pass(report: Report) -> Report | None:
    """The model's last pass, or else that of a sibling folder, since a trainer writes each step to a new one."""
    model = report.model.id
    if own := _best_pass(report, runs_of(model), lambda _: True):
        return own
    series = model.rstrip(digits)
    if series == model or not (Path(model).is_absolute() or "://" in model):
        return None
    word = "".join(re.findall("[a-z]+", Path(series).name.lower())[-1:])  # in the key of each, so few are opened
    return _best_pass(report, _runs(f"*{word}*" if word else "*"), lambda other: other.rstrip(digits) == series)


def _best_pass(report: Report, runs: list[Path], is_related: Callable[[str], bool]) -> Report | None:
    """The latest pass that ran every stage that `report` did; failing that, the one that ran most of them.

    Otherwise a quick `inspect` would displace last night's full run as the baseline.
    """
    wanted = stages_run(report)
    best, shared = None, 0
    passes = [folder for folder in runs if folder.name.endswith("-pass")]
    for folder in passes[:PASSES_SEARCHED]:
        with contextlib.suppress(UsageError):  # damaged, half written, or from a later release
            earlier = load_report(folder)
            if (
                earlier.run != report.run
                and is_related(earlier.model.id)
                and len(wanted & stages_run(earlier)) > shared
            ):
                best, shared = earlier, len(wanted & stages_run(earlier))
        if shared == len(wanted):
            break
    return best


def runs_of(model_id: str) -> list[Path]:
    """The folders of a model's runs, latest first."""
    return _runs(model_key(model_id))


def runs_named(prefix: str) -> list[Path]:
    """The folders of any model's runs whose names start with `prefix`, latest first."""
    return [folder for folder in _runs("*") if folder.name.startswith(prefix)]


def _runs(key: str) -> list[Path]:
    try:
        return sorted(
            (file.parent for file in _reports_folder().glob(f"{key}/*/report.json")), key=lambda run: run.name
        )[::-1]
    except OSError:
        return []


def _reports_folder() -> Path:
    return home() / "reports"
