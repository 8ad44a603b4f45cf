"""The sections of a report. Each becomes a Prefect artifact and a part of report.html."""

from collections.abc import Iterator, Mapping, Sequence

from pydantic import JsonValue

from layerproof.core.findings import Finding
from layerproof.core.stages import Stage
from layerproof.report.advice import advice_section
from layerproof.report.charts import Scale, drift_chart, heat_map
from layerproof.report.details import KernelCase, ProjectionRow
from layerproof.report.document import (
    Badge,
    Block,
    Bullets,
    Figure,
    Folded,
    Heading,
    Inline,
    Line,
    Name,
    Picture,
    ReportSection,
    Table,
    Verbatim,
)
from layerproof.report.headline import finding_counts, subject
from layerproof.report.ranking import (
    KERNEL_TOLERANCE,
    MAGNITUDE,
    MAPPED_KINDS,
    SQNR,
    WORST_KEPT,
    Measure,
    by_cell,
    nan_as_worst,
)
from layerproof.report.record import Changes, Report
from layerproof.report.summaries import (
    not_checked_by_reason,
    status_word,
    summarise_cases,
    summarise_stage,
    tensors_to_list,
    worst_layers,
)
from layerproof.report.ways import ways_of_serving
from layerproof.report.wording import counted, duration, figure, flattened, format_value, moment

REPEATS_SHOWN = 3
LAYERS_NAMED = 3

# Rounding to NVFP4 gives about 20.5 dB, GPTQ 14 to 18, and FP8 about 31.
_SQNR = Scale("SQNR against the source (dB)", SQNR, (6, 10, 14, 17, 19.5, 24))
_KERNEL = Scale("Share of the kernel's tolerance used", KERNEL_TOLERANCE, (0.2, 0.4, 0.6, 0.8, 0.9, 1))
_MAGNITUDE = Scale("Largest weight", MAGNITUDE, (0.1, 0.3, 1, 3, 10, 100))

_CAPTIONS = {
    _SQNR: "Darker is further from the source. Plain rounding to NVFP4 gives about 20 dB; GPTQ and AWQ give less.",
    _KERNEL: "The linear kernel's output against the reference's. Above 100% fails.",
    _MAGNITUDE: "The largest absolute value, decoded. A cell far from its neighbours may have a wrong scale.",
}


def sections(report: Report) -> list[ReportSection]:
    """In reading order, without those that this run has nothing for."""
    built = (build(report) for build in (summary, heat_maps, worst_projections, kernels, generation, quality, serving))
    return [section for section in built if section is not None]


def summary(report: Report) -> ReportSection:
    """The verdict, what is wrong, what changed, and what was not checked."""
    counts, where = finding_counts(report), report.environment.device and f" on {report.environment.device}"
    blocks: list[Block] = [
        Heading(Badge(report.verdict.upper()), subject(report)),
        Line(f"{counts}. {duration(report.seconds)}{where}, {moment(report.finished_at)}."),
    ]
    for finding in report.findings:
        blocks += _finding(finding)
    for stage in report.unfinished:
        blocks += [Heading(Badge("unfinished"), stage.name), Line(stage.reason or "")]
    if report.changes is not None:
        blocks += _changes(report.changes)
    blocks += [Heading("Stages"), _stages_table(report)]
    if report.not_checked:
        entries = [Line(entry.what, "\N{EM DASH}", entry.why) for entry in not_checked_by_reason(report)]
        blocks += [Heading("Not checked"), Bullets(entries)]
    if measured := list(_measurements(report)):
        blocks.append(Folded("Measurements", measured))
    blocks.append(Folded("Model and environment", [Table(["what", "value"], list(_provenance(report)))]))
    if report.settings:
        rows: list[list[Inline]] = [[Name(key), format_value(value)] for key, value in flattened(report.settings)]
        blocks.append(Folded("Settings", [Table(["setting", "value"], rows)]))
    return ReportSection("summary", "Summary", f"{report.verdict.upper()}: {counts}. {subject(report)}", blocks)


def _finding(finding: Finding) -> Iterator[Block]:
    yield Heading(Badge(finding.severity), Name(finding.rule), f"({finding.blame})")
    yield Line(finding.message)
    if named := tensors_to_list(finding):
        more = finding.count - len(named)
        yield Bullets([Line(Name(name)) for name in named] + ([Line(f"and {more:,} more")] if more > 0 else []))
    yield Line(finding.hint)


def _changes(changes: Changes) -> Iterator[Block]:
    yield Heading(f"Since the last pass, {moment(changes.finished_at)}")
    lines = [Line(Badge(change.kind), f"{change.what}: {change.detail}") for change in changes.items]
    yield Bullets(lines) if lines else Line("Nothing is new, worse or changed.")


def _stages_table(report: Report) -> Table:
    rows: list[list[Inline]] = [
        [
            stage.name,
            Badge(status_word(stage)),
            Figure(duration(stage.seconds), stage.seconds),
            summarise_stage(report, stage.name),
        ]
        for stage in report.stages
        if stage.status != "skipped"
    ]
    return Table(["stage", "status", "time", "result"], rows).without_empty_columns()


def _measurements(report: Report) -> Iterator[Block]:
    for stage in report.stages:
        if tables := _stage_metrics(report, stage.name):
            yield from (Heading(stage.name), *tables)


def _provenance(report: Report) -> Iterator[list[Inline]]:
    facts = {"run": report.run}
    for role, model in (("model", report.model), ("source", report.source)):
        if model is not None:
            facts |= {role: model.id, f"{role} revision": model.revision, f"{role} fingerprint": model.fingerprint}
    facts |= {"device": report.environment.device, "driver": report.environment.driver, **report.environment.versions}
    for what, value in facts.items():
        if value:
            yield [what, Name(value)]
    for use, kernel in report.environment.kernels.items():
        yield [f"kernel for {use}", f"{kernel.name} ({kernel.origin}; {kernel.version})"]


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
            _number(row.gain, ".3f"),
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


def kernels(report: Report) -> ReportSection | None:
    """Which kernels were checked, on what, and how each case went."""
    environment = report.environment
    if not report.kernel_cases:
        return None
    driver = environment.driver and f", driver {environment.driver}"
    blocks: list[Block] = [Line(f"On {environment.device}{driver}. A case fails above 100% of its tolerance.")]
    for stage in Stage:
        if cases := [case for case in report.kernel_cases if case.stage == stage]:
            blocks += _kernel_stage(report, stage, cases)
    if environment.kernels:
        rows: list[list[Inline]] = [
            [use, Name(kernel.name), kernel.origin, Name(kernel.version)] for use, kernel in environment.kernels.items()
        ]
        blocks += [Heading("What was checked"), Table(["used for", "kernel", "origin", "version"], rows)]
    return ReportSection("kernels", "Kernels", summarise_cases(report.kernel_cases), blocks)


def _kernel_stage(report: Report, stage: Stage, cases: Sequence[KernelCase]) -> Iterator[Block]:
    failed = [case for case in cases if not case.passed]
    failed.sort(key=lambda case: nan_as_worst(case.allowance_used or 0.0), reverse=True)
    passed = [case for case in cases if case.passed]
    yield Heading(Badge("failed") if failed else "", stage)
    yield Line(f"{', '.join(dict.fromkeys(case.kernel for case in cases))}: {summarise_cases(cases)}.")
    if failed:
        yield _cases_table(failed)
    if commands := list(dict.fromkeys(case.repeat for case in failed if case.repeat))[:REPEATS_SHOWN]:
        yield Line("To repeat the worst:")
        yield Verbatim("\n".join(commands))
    if passed:
        yield Folded(f"{counted(len(passed), 'case')} passed", [_cases_table(passed)])
    if measured := _stage_metrics(report, stage):
        yield Folded("Measurements", measured)


def _cases_table(cases: Sequence[KernelCase]) -> Table:
    several = len({case.kernel for case in cases}) > 1
    rows: list[list[Inline]] = [
        [
            case.kernel if several else "",
            Name(case.case),
            _number(case.allowance_used, KERNEL_TOLERANCE.style),
            format_value(case.metrics) if case.metrics else "",
        ]
        for case in cases
    ]
    return Table(["kernel", "case", "tolerance", "figures"], rows).without_empty_columns()


def generation(report: Report) -> ReportSection | None:
    """What the streamed model wrote, beside what the full load wrote."""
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
    if measured := _stage_metrics(report, Stage.GENERATION):
        blocks += [Heading("Measurements"), *measured]
    return ReportSection("generation", "Generated text", summarise_stage(report, Stage.GENERATION), blocks)


def quality(report: Report) -> ReportSection | None:
    """What quantisation cost, and in which layers."""
    blocks = ways_of_serving(report)
    if worst := worst_layers(report.drift)[:LAYERS_NAMED]:
        named = ", ".join(f"layer {layer.layer} ({figure(layer.own_error, '.1%')})" for layer in worst)
        blocks.append(Picture(drift_chart(report.drift), f"The largest own errors: {named}."))
    if not blocks:
        return None
    if report.advice is not None:
        blocks += advice_section(report.advice)
    if measured := _stage_metrics(report, Stage.QUALITY):
        blocks += [Heading("Measurements"), *measured]
    return ReportSection("quality", "Quality", summarise_stage(report, Stage.QUALITY), blocks)


def serving(report: Report) -> ReportSection | None:
    """How far the server's answers were from ours, and which hypotheses were replayed."""
    if report.metric(Stage.SERVING, "mean_kl") is None:
        return None
    key = "KL divergences are from our fp32 pass, in nats. The floor is our own, when we round what the server rounds."
    blocks = [Line(key), *_stage_metrics(report, Stage.SERVING)]
    return ReportSection("serving", "Serving", summarise_stage(report, Stage.SERVING), blocks)


def _number(value: float | None, style: str = "") -> Figure:
    return Figure(figure(value, style), value)


def _cell(value: JsonValue) -> Inline:
    return _number(value) if isinstance(value, int | float) and not isinstance(value, bool) else format_value(value)


def _records_table(records: Sequence[Mapping[str, JsonValue]]) -> Table:
    rows = [dict(flattened(record)) for record in records]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return Table(columns, [["" if row.get(key) is None else _cell(row[key]) for key in columns] for row in rows])


def _stage_metrics(report: Report, name: Stage) -> list[Block]:
    """Whatever a stage measured: one table of single values and standard errors, and one for each list of records."""
    stage = report.stage(name)
    values: list[list[Inline]] = []
    lists: list[Block] = []
    metrics = dict(flattened(stage.metrics if stage else {}))
    metrics.pop("ways", None)  # which have tables of their own
    standard_errors = {key: metrics.pop(f"{key}_se") for key in list(metrics) if f"{key}_se" in metrics}
    for key, value in metrics.items():
        if isinstance(value, list) and (records := [item for item in value if isinstance(item, dict) and item]):
            lists += [Line(Name(key)), _records_table(records)]
        elif key in standard_errors:
            values.append([Name(key), f"{format_value(value)} ± {format_value(standard_errors[key])}"])
        else:
            values.append([Name(key), format_value(value)])
    return [Table(["metric", "value"], values), *lists] if values else lists
