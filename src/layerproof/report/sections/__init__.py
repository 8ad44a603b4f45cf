"""The sections of a report. Each becomes a Prefect artifact and a part of report.html."""

from layerproof.report.document import ReportSection
from layerproof.report.record import Report
from layerproof.report.sections.generation import generation_section
from layerproof.report.sections.kernels import kernels_section
from layerproof.report.sections.projections import heat_maps, worst_projections
from layerproof.report.sections.quality import quality_section
from layerproof.report.sections.serving import serving_section
from layerproof.report.sections.summary import summary_section

# In reading order.
SECTIONS = (
    summary_section,
    heat_maps,
    worst_projections,
    kernels_section,
    generation_section,
    quality_section,
    serving_section,
)


def sections(report: Report) -> list[ReportSection]:
    """Without those that this run has nothing for."""
    return [section for build in SECTIONS if (section := build(report))]
