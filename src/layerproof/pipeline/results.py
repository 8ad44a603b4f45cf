"""What the stages of a run have found so far, and the status that each has earned."""

from collections.abc import Iterable, Mapping

from layerproof.core.findings import Finding, NotChecked
from layerproof.core.stages import Stage
from layerproof.pipeline.duplicates import without_duplicates
from layerproof.report.record import Outcome, StageResult, StageSummary, Status
from layerproof.settings import Settings
from layerproof.stages.context import Context


class Results:
    """The results of a stage and of all before it. This is what passes from one stage to the next.

    Not a dataclass: Prefect walks every dataclass that a task is given, which takes minutes for a large checkpoint.
    """

    def __init__(
        self,
        context: Context,
        stages: Mapping[Stage, StageResult] | None = None,
        without_output: frozenset[Stage] = frozenset(),
    ) -> None:
        self.context = context
        self.stages = {stage: _overruled(result, stages) for stage, result in stages.items()} if stages else {}
        self.without_output = without_output  # the stages that left nothing for those that need them

    def then(self, result: StageResult, context: Context | None = None) -> "Results":
        """With one more stage. `context` is what it hands on, if anything."""
        stage = result.summary.name
        without_output = self.without_output | ({stage} if context is None else set())
        return Results(context or self.context, {**self.stages, stage: result}, without_output)

    def joined(self, *others: "Results") -> "Results":
        """Where branches of the graph meet. The context is this branch's."""
        stages = {stage: result for branch in (self, *others) for stage, result in branch.stages.items()}
        return Results(self.context, stages, self.without_output.union(*(other.without_output for other in others)))

    @property
    def failed(self) -> list[Stage]:
        """The stages with an error finding, in running order."""
        return [stage for stage in Stage if stage in self.stages and self.stages[stage].summary.status == "failed"]


def conclude(stage: Stage, settings: Settings, outcome: Outcome, seconds: float) -> StageResult:
    """Applies the config's `rules` to the findings, drops the duplicates, and gives the stage its status."""
    findings = without_duplicates(settings.graded(outcome.findings))
    findings = [finding.model_copy(update={"stage": stage}) for finding in findings]
    not_checked = list(outcome.not_checked)
    status = _status(findings, outcome.unfinished)
    if outcome.unfinished is not None:
        not_checked.append(NotChecked(what=f"{stage}, in whole or in part", why=outcome.unfinished))
    metrics = outcome.metrics.as_tree()
    return StageResult(
        summary=StageSummary(
            name=stage, status=status, reason=outcome.unfinished, seconds=round(seconds, 3), metrics=metrics
        ),
        outcome=outcome.model_copy(update={"findings": findings, "not_checked": not_checked}),
    )


def unfinished(stage: Stage, settings: Settings, reason: str) -> StageResult:
    """A stage that applies and cannot start. The run cannot pass."""
    return conclude(stage, settings, Outcome(unfinished=reason), seconds=0)


def skipped(stage: Stage, reason: str) -> StageResult:
    """A stage that was not asked for, does not apply, or follows a failure. It does not sway the verdict."""
    summary = StageSummary(name=stage, status="skipped", reason=reason)
    return StageResult(summary=summary, outcome=Outcome(not_checked=[NotChecked(what=stage, why=reason)]))


def _overruled(result: StageResult, stages: Mapping[Stage, StageResult]) -> StageResult:
    """What another stage has seen to be no fault stays in the report, as information."""
    findings = [
        finding.model_copy(update={"severity": "info", "message": f"{finding.message} {reason}"})
        if (reason := _why_no_fault(finding, stages))
        else finding
        for finding in result.outcome.findings
    ]
    if findings == result.outcome.findings:
        return result
    status = _status(findings, result.summary.reason)
    return StageResult(
        summary=result.summary.model_copy(update={"status": status}),
        outcome=result.outcome.model_copy(update={"findings": findings}),
    )


def _why_no_fault(finding: Finding, stages: Mapping[Stage, StageResult]) -> str | None:
    overrulings = (overruling for result in stages.values() for overruling in result.outcome.overrules)
    return next((overruling.reason for overruling in overrulings if overruling.covers(finding)), None)


def _status(findings: Iterable[Finding], unfinished: str | None) -> Status:
    if any(finding.severity == "error" for finding in findings):
        return "failed"
    return "passed" if unfinished is None else "error"
