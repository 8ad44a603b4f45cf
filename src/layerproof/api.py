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
    from layerproof.checks import direct
    from layerproof.checks.preflight import preflight
    from layerproof.device.lease import release_devices
    from layerproof.report.history import keep

    settings = settings or Settings()
    preflight(settings)
    try:
        report = direct.check(fspath(model), settings)
    finally:
        release_devices()
    keep(report, settings.out)
    return report
