"""Builds the report and its verdict from the stages' results."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import get_args

from pydantic import JsonValue

from layerproof.core.findings import Finding, Severity
from layerproof.core.identity import ModelIdentity
from layerproof.core.stages import Stage
from layerproof.report.details import ProjectionRow
from layerproof.report.ranking import representatives
from layerproof.report.record import Environment, Report, StageResult, Verdict


def verdict_of(results: Sequence[StageResult]) -> Verdict:
    if any(finding.severity == "error" for result in results for finding in result.outcome.findings):
        return "fail"
    statuses = {result.summary.status for result in results}
    return "pass" if "passed" in statuses and "error" not in statuses else "incomplete"


def assemble(
    results: Iterable[StageResult],
    *,
    model: ModelIdentity,
    source: ModelIdentity | None,
    environment: Environment,
    settings: dict[str, JsonValue],
    seconds: float,
) -> Report:
    ordered = sorted(results, key=lambda result: list(Stage).index(result.summary.name))
    outcomes = [result.outcome for result in ordered]
    findings = [finding for outcome in outcomes for finding in outcome.findings]
    projections = _with_structure_faults((row for outcome in outcomes for row in outcome.projections), findings)
    kernels = {use: kernel for outcome in outcomes for use, kernel in outcome.kernels.items()}
    not_checked = (
        unchecked.model_copy(update={"stage": result.summary.name})
        for result in ordered
        for unchecked in result.outcome.not_checked
    )
    return Report(
        verdict=verdict_of(ordered),
        model=model,
        source=source,
        seconds=round(seconds, 3),
        environment=environment.model_copy(update={"kernels": kernels}),
        settings=settings,
        stages=[result.summary for result in ordered],
        findings=sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity)),
        not_checked=list(dict.fromkeys(not_checked)),
        projection_count=len(projections),
        projections=representatives(projections, findings),
        all_projections=projections,
        kernel_cases=[case for outcome in outcomes for case in outcome.kernel_cases],
        texts=[text for outcome in outcomes for text in outcome.texts],
        drift=[layer for outcome in outcomes for layer in outcome.drift],
        advice=next((outcome.advice for outcome in outcomes if outcome.advice), None),
    )


def _with_structure_faults(rows: Iterable[ProjectionRow], findings: Iterable[Finding]) -> list[ProjectionRow]:
    """Adds the faults that `structure` found, without which a row with a bad scalar scale would look healthy."""
    broken: dict[str, dict[str, None]] = defaultdict(dict)
    for finding in findings:
        if finding.stage == Stage.STRUCTURE and finding.severity != "info":
            for name in (*finding.tensors, *finding.other_tensors):
                broken[name][finding.rule] = None
    return [
        row.model_copy(update={"faults": [*broken[row.name], *row.faults]}) if row.name in broken else row
        for row in rows
    ]
