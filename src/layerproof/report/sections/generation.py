"""What the streamed model wrote, beside what the full load wrote."""

from layerproof.core.stages import Stage
from layerproof.report.document import Badge, Block, Heading, Line, ReportSection, Verbatim
from layerproof.report.record import Report
from layerproof.report.sections.metrics import metric_tables
from layerproof.report.summaries import summarise_stage


def generation_section(report: Report) -> ReportSection | None:
    if not report.texts:
        return None
    blocks: list[Block] = []
    for position, text in enumerate(report.texts, 1):
        blocks += [Heading(f"Prompt {position}"), Verbatim(text.prompt), Line("Streamed:"), Verbatim(text.streamed)]
        if text.reference is None:
            blocks.append(Line(Badge("not compared"), "There was no full load."))
        else:
            label = "Full load, the same:" if text.reference == text.streamed else "Full load, which differs:"
            blocks += [Line(label), Verbatim(text.reference)]
    if measured := metric_tables(report, Stage.GENERATION):
        blocks += [Heading("Measurements"), *measured]
    return ReportSection("generation", "Generated text", summarise_stage(report, Stage.GENERATION), blocks)
