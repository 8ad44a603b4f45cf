"""Running a check as a stage: timed, graded by the settings, and turned into a result even if it breaks."""

import logging
import time
from collections.abc import Callable, Iterable

from layerproof.device import waiting
from layerproof.errors import CannotRunError, TransientError, UsageError
from layerproof.report.findings import Finding, NotChecked
from layerproof.report.record import Outcome, StageResult, StageSummary, Status
from layerproof.settings import Settings
from layerproof.stages import Stage

log = logging.getLogger(__name__)


def run_stage(
    stage: Stage, settings: Settings, check: Callable[[], Outcome], *, will_retry: bool = False
) -> StageResult:
    """Only misuse is raised from here, and a transient fault if the caller `will_retry`."""
    started, waited = time.monotonic(), waiting.so_far()
    try:
        outcome = check()
    except UsageError:
        raise
    except Exception as error:
        if will_retry and isinstance(error, TransientError):
            raise
        outcome = Outcome(unfinished=reason_for(error))
    return conclude(stage, settings, outcome, time.monotonic() - started - (waiting.so_far() - waited))


def conclude(stage: Stage, settings: Settings, outcome: Outcome, seconds: float) -> StageResult:
    findings = _graded(outcome.findings, stage, settings)
    gaps = list(outcome.not_checked)
    status: Status = "failed" if any(finding.severity == "error" for finding in findings) else "passed"
    if outcome.unfinished is not None:
        gaps.append(NotChecked(what=f"{stage}, in whole or in part", why=outcome.unfinished))
        status = "error" if status == "passed" else status
    summary = StageSummary(
        name=stage, status=status, reason=outcome.unfinished, seconds=round(seconds, 3), metrics=outcome.metrics
    )
    return StageResult(summary=summary, outcome=outcome.model_copy(update={"findings": findings, "not_checked": gaps}))


def skipped(stage: Stage, reason: str) -> StageResult:
    """A stage that was not asked for, does not apply, or follows a failure. It does not sway the verdict."""
    summary = StageSummary(name=stage, status="skipped", reason=reason)
    return StageResult(summary=summary, outcome=Outcome(not_checked=[NotChecked(what=stage, why=reason)]))


def reason_for(error: Exception) -> str:
    """One line for the report. The traceback goes to the debug log."""
    log.debug("A stage could not finish.", exc_info=error)
    return str(error) if isinstance(error, CannotRunError) else f"{type(error).__name__}: {error}"


def _graded(findings: Iterable[Finding], stage: Stage, settings: Settings) -> list[Finding]:
    grades = ((finding, settings.rules.get(finding.rule, finding.severity)) for finding in findings)
    return [
        finding.model_copy(update={"stage": stage, "severity": grade}) for finding, grade in grades if grade != "ignore"
    ]
