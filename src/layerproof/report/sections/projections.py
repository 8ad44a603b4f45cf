"""The heat maps, and the table of the worst projections."""

from layerproof.core.stages import Stage
from layerproof.report.charts.heat_map import Scale, heat_map
from layerproof.report.details import ProjectionRow
from layerproof.report.document import Block, Figure, Inline, Line, Name, Picture, ReportSection, Table
from layerproof.report.ranking import KERNEL_TOLERANCE, MAGNITUDE, MAPPED_KINDS, SQNR, WORST_KEPT, Measure, by_cell
from layerproof.report.record import Report
from layerproof.report.sections.metrics import number
from layerproof.report.summaries import summarise_stage
from layerproof.report.wording import counted

# Rounding to NVFP4 gives about 20.5 dB, GPTQ 14 to 18, and FP8 about 31.
_SQNR = Scale("SQNR against the source (dB)", SQNR, (6, 10, 14, 17, 19.5, 24))
_KERNEL = Scale("Share of the kernel's tolerance used", KERNEL_TOLERANCE, (0.2, 0.4, 0.6, 0.8, 0.9, 1))
_MAGNITUDE = Scale("Largest weight", MAGNITUDE, (0.1, 0.3, 1, 3, 10, 100))

_CAPTIONS = {
    _SQNR: "Darker is further from the source. Plain rounding to NVFP4 gives about 20 dB; GPTQ and AWQ give less.",
    _KERNEL: "The linear kernel's output against the reference's. Above 100% fails.",
    _MAGNITUDE: "The largest absolute value, decoded. A cell far from its neighbours may have a wrong scale.",
}


def heat_maps(report: Report) -> ReportSection | None:
    cells = by_cell(report.projections)
    if not cells:
        return None
    rows = [row for experts in cells.values() for row in experts]
    scales = [scale for scale in _CAPTIONS if any(scale.measure.of(row) is not None for row in rows)]
    blocks: list[Block] = []
    for scale in scales or [_MAGNITUDE]:
        # A fault is marked on the maps of what is to blame. A rule's most severe finding comes first, and wins.
        findings = [finding for finding in report.findings if (finding.blame == "kernel") == (scale is _KERNEL)]
        marked = {finding.rule: finding.severity for finding in reversed(findings)}
        blocks.append(Picture(heat_map(cells, scale, marked), _CAPTIONS[scale]))
    notes = [
        "Each cell shows its worst expert." * any(row.expert is not None for row in rows),
        f"Only the {MAPPED_KINDS} worst kinds are drawn." * (len({kind for _, kind in cells}) == MAPPED_KINDS),
        "What lies outside the layers is not drawn." * any(row.layer is None for row in report.projections),
    ]
    if any(notes):
        blocks.append(Line(*notes))
    return ReportSection("heat-maps", "Heat maps", summarise_stage(report, Stage.PROJECTIONS), blocks)


def worst_projections(report: Report) -> ReportSection | None:
    if not report.projections:
        return None
    reported = {finding.rule for finding in report.findings}

    def cells(row: ProjectionRow) -> list[Inline]:
        return [
            Name(row.name),
            ", ".join(rule for rule in row.faults if rule in reported),
            _measured(SQNR, row.sqnr_db),
            _measured(KERNEL_TOLERANCE, row.kernel_allowance_used),
            number(row.gain, ".3f"),
            _measured(SQNR, row.worst_row_db),
            _measured(MAGNITUDE, row.weight_amax),
            row.format,
        ]

    columns = ["projection", "faults", "SQNR, dB", "kernel tolerance", "gain", "worst row, dB", "largest", "format"]
    table = Table(columns, [cells(row) for row in report.projections[:WORST_KEPT]]).without_empty_columns()
    total = counted(report.projection_count, "projection")
    cut = f"report.html lists only the {WORST_KEPT} worst." * (report.projection_count > WORST_KEPT)
    blocks: list[Block] = [Line("Worst first.", cut, f"projections.csv has every figure of all {total}."), table]
    return ReportSection("projections", "Worst projections", f"Worst: {report.projections[0].name}", blocks)


def _measured(measure: Measure, value: float | None) -> Figure:
    return Figure(measure.format(value), value)
