"""How far the server's answers were from ours, and which hypotheses were replayed."""

from layerproof.core.stages import Stage
from layerproof.report.document import Line, ReportSection
from layerproof.report.record import Report
from layerproof.report.sections.metrics import metric_tables
from layerproof.report.summaries import summarise_stage


def serving_section(report: Report) -> ReportSection | None:
    if report.metric(Stage.SERVING, "mean_kl") is None:
        return None
    key = "KL divergences are from our fp32 pass, in nats. The floor is our own, when we round what the server rounds."
    blocks = [Line(key), *metric_tables(report, Stage.SERVING)]
    return ReportSection("serving", "Serving", summarise_stage(report, Stage.SERVING), blocks)
