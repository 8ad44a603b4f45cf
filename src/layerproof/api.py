"""The Python interface. These names and the two flows that docs/api.md lists are stable; all else is private."""

from collections.abc import Sequence
from os import PathLike, fspath
from typing import Literal, overload

from layerproof.core.errors import CannotRunError, LayerproofError, UsageError
from layerproof.core.findings import Finding
from layerproof.report.files import load_report
from layerproof.report.record import Report
from layerproof.report.repairs import RepairRecord
from layerproof.settings import Settings, load_settings

__all__ = [
    "CannotRunError",
    "Finding",
    "LayerproofError",
    "RepairRecord",
    "Report",
    "Settings",
    "UsageError",
    "check",
    "load_report",
    "load_settings",
    "repair",
]


def check(model: str | PathLike[str], settings: Settings | None = None) -> Report:
    """What `layerproof check` does, without printing. A faulty checkpoint is a report, not an exception."""
    from layerproof.pipeline import commands
    from layerproof.pipeline.run import run_scope
    from layerproof.report.history import keep

    settings = _given(settings)
    with run_scope():
        report = commands.check(fspath(model), settings)
    keep(report, settings.out)
    return report


@overload
def repair(
    model: str | PathLike[str],
    to: str | PathLike[str],
    settings: Settings | None = None,
    *,
    bf16: Sequence[str] = (),
    dry_run: Literal[False] = False,
) -> Report: ...


@overload
def repair(
    model: str | PathLike[str],
    to: str | PathLike[str],
    settings: Settings | None = None,
    *,
    bf16: Sequence[str] = (),
    dry_run: Literal[True],
) -> RepairRecord: ...


def repair(
    model: str | PathLike[str],
    to: str | PathLike[str],
    settings: Settings | None = None,
    *,
    bf16: Sequence[str] = (),
    dry_run: bool = False,
) -> Report | RepairRecord:
    """What `layerproof repair` does, without printing. Returns the report of the copy, or of a dry run the plan."""
    from layerproof.pipeline.run import run_scope
    from layerproof.repair import RepairRun
    from layerproof.report.history import keep

    settings = _given(settings)
    with run_scope():
        run = RepairRun(fspath(model), to, settings, [bf16] if isinstance(bf16, str) else bf16, dry_run=dry_run)
        if dry_run:
            return run.planned
        report = run.write()
    keep(report, settings.out)
    return report


def _given(settings: Settings | None) -> Settings:
    if not isinstance(settings, Settings | None):
        raise UsageError(f"settings is a {type(settings).__name__}. Give load_settings(profile, overrides).")
    return settings or Settings()
