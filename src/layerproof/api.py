"""The Python interface. These names and the two flows that docs/api.md lists are stable; all else is private."""

from os import PathLike, fspath

from layerproof.errors import CannotRunError, LayerproofError, UsageError
from layerproof.report.files import load_report
from layerproof.report.findings import Finding
from layerproof.report.record import Report
from layerproof.settings import Settings, load_settings

__all__ = [
    "CannotRunError",
    "Finding",
    "LayerproofError",
    "Report",
    "Settings",
    "UsageError",
    "check",
    "load_report",
    "load_settings",
]


def check(model: str | PathLike[str], settings: Settings | None = None) -> Report:
    """What `layerproof check` does, without printing. A faulty checkpoint is a report, not an exception."""
    from layerproof.checks.direct import check_and_keep

    if not isinstance(settings, Settings | None):
        raise UsageError(f"settings is a {type(settings).__name__}. Give load_settings(profile, overrides).")
    report, _ = check_and_keep(fspath(model), settings or Settings())
    return report
