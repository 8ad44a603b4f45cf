"""What the report says, a section a file. Each becomes a Prefect artifact and a part of report.html."""

from layerproof.report.document import Section
from layerproof.report.record import Report
from layerproof.report.sections.generation import generation
from layerproof.report.sections.kernels import kernels
from layerproof.report.sections.projections import heat_maps, worst_projections
from layerproof.report.sections.quality import quality
from layerproof.report.sections.summary import summary


def sections(report: Report) -> list[Section]:
    """In reading order, without those that this run has nothing for."""
    built = (build(report) for build in (summary, heat_maps, worst_projections, kernels, generation, quality))
    return [section for section in built if section is not None]
