"""From the stages' results to the report and its verdict."""

import math
from collections.abc import Iterable, Sequence
from typing import get_args

from pydantic import JsonValue

from layerproof.report.details import ProjectionRow
from layerproof.report.findings import Severity
from layerproof.report.record import Environment, ModelIdentity, Report, StageResult, Verdict
from layerproof.stages import Stage


def verdict_of(results: Sequence[StageResult]) -> Verdict:
    if any(finding.severity == "error" for result in results for finding in result.outcome.findings):
        return "fail"
    statuses = {result.summary.status for result in results}
    return "pass" if "passed" in statuses and "error" not in statuses else "incomplete"


def badness(row: ProjectionRow) -> tuple[int, float, float]:
    """Orders projections from sound to broken. A NaN is worse than any number."""

    def worst_if_nan(value: float) -> float:
        return math.inf if math.isnan(value) else value

    noise = -math.inf if row.sqnr_db is None else worst_if_nan(-row.sqnr_db)
    return len(row.faults), noise, worst_if_nan(row.kernel_allowance_used or 0.0)


def worst_per_cell(rows: Iterable[ProjectionRow]) -> list[ProjectionRow]:
    cells: dict[tuple[int | None, str], ProjectionRow] = {}
    for row in rows:
        cell = row.layer, row.projection
        cells[cell] = max(cells.get(cell, row), row, key=badness)
    return list(cells.values())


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
    projections = [row for outcome in outcomes for row in outcome.projections]
    kernels = {use: kernel for outcome in outcomes for use, kernel in outcome.kernels.items()}
    return Report(
        verdict=verdict_of(ordered),
        model=model,
        source=source,
        seconds=round(seconds, 3),
        environment=environment.model_copy(update={"kernels": kernels}),
        settings=settings,
        stages=[result.summary for result in ordered],
        findings=sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity)),
        not_checked=list(dict.fromkeys(gap for outcome in outcomes for gap in outcome.not_checked)),
        projections=worst_per_cell(projections),
        all_projections=projections,
        kernel_cases=[case for outcome in outcomes for case in outcome.kernel_cases],
        texts=[text for outcome in outcomes for text in outcome.texts],
        drift=[layer for outcome in outcomes for layer in outcome.drift],
    )
