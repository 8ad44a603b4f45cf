"""The first section: the verdict, what is wrong, what changed, and what was not checked."""

from collections.abc import Iterator

from layerproof.core.findings import Finding
from layerproof.report.coverage import ignored_rules, source_and_targets, what_passed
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
    ReportSection,
    Table,
    hint_spans,
)
from layerproof.report.headline import finding_counts, subject
from layerproof.report.record import Changes, Report
from layerproof.report.sections.metrics import metric_tables
from layerproof.report.summaries import not_checked_by_reason, status_word, summarise_stage, tensors_to_list
from layerproof.report.wording import duration, flattened, format_value, moment


def summary_section(report: Report) -> ReportSection:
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
    if report.verdict == "pass":
        covered = what_passed(report), source_and_targets(report)
        blocks += [Heading("Checked"), Bullets([Line(text) for text in covered if text])]
    if not_checked := [*not_checked_by_reason(report), *ignored_rules(report)]:
        entries = [Line(entry.what, "\N{EM DASH}", entry.why) for entry in not_checked]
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
    yield Line(*hint_spans(finding.hint))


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
        if tables := metric_tables(report, stage.name):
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
