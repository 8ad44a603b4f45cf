"""The few figures by which an export is chosen: its size, its recipe, and how far it is from its source."""

from rich.filesize import decimal

from layerproof.core.stages import Stage
from layerproof.report.record import Report
from layerproof.report.wording import figure, format_value, with_error

# Each way of serving, and how its metrics' names begin.
WAYS = {"weights only": "", "with activations": "w4a4_"}


def export_figures(report: Report) -> dict[str, str]:
    """Those that the run measured, by their labels."""
    size = report.metric(Stage.STRUCTURE, "bytes")
    formats = report.metrics(Stage.STRUCTURE).get("weights")
    projections = report.metrics(Stage.PROJECTIONS)
    median, worst = (report.metric(Stage.PROJECTIONS, f"{which}_sqnr_db") for which in ("median", "worst"))
    figures = {
        "size": decimal(int(size), precision=2) if size else "",
        "weights by format": format_value(formats) if formats else "",
        "recipe": format_value(projections.get("made_by") or projections.get("recipe", "")),
        "SQNR, median": "" if median is None else f"{figure(median, '.1f')} dB",
        "SQNR, worst": "" if worst is None else f"{figure(worst, '.1f')} dB",
    }
    for way, prefix in WAYS.items():
        figures[f"KL, {way}"] = _with_error(report, f"{prefix}mean_kl", ".3g")
        figures[f"top-1, {way}"] = _with_error(report, f"{prefix}top1_agreement", ".1%")
    return {label: text for label, text in figures.items() if text}


def _with_error(report: Report, key: str, style: str) -> str:
    value, error = (report.metric(Stage.QUALITY, name) for name in (key, f"{key}_se"))
    return "" if value is None else with_error(value, error, style)
