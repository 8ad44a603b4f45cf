"""The last task of a run: one report, kept on disk, shown as artifacts and announced as an event."""

import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect.artifacts import create_markdown_artifact
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.runtime import flow_run

from layerproof.checkpoint.content import identity
from layerproof.checkpoint.location import locate
from layerproof.checks.environment import describe_environment
from layerproof.checks.fetch import Subject
from layerproof.checks.stage import reason_for
from layerproof.report.assembly import assemble
from layerproof.report.headline import headline
from layerproof.report.history import keep
from layerproof.report.markdown import pages
from layerproof.report.record import ModelIdentity, Report
from layerproof.settings import Settings
from layerproof.stages import Stage
from layerproof.tasks.stage import Step, uncached_task

log = logging.getLogger(__name__)

TASK_NAME = "verdict"
WITHOUT_DEVICE = frozenset({Stage.FETCH, Stage.STRUCTURE, Stage.SHARD})


class Ending:
    """The report, and the folder of its files if they could be written. A plain class, as `Step` is."""

    def __init__(self, report: Report, folder: Path | None) -> None:
        self.report = report
        self.folder = folder
        self.flow_run = UUID(flow_run.id)


def verdict(settings: Settings, steps: Sequence[Step[Any]], model: str | None = None) -> Ending:
    """`model` is None for a run that checked kernels alone."""
    return uncached_task(_conclude, TASK_NAME)(settings, steps, model)


def _conclude(settings: Settings, steps: Sequence[Step[Any]], model: str | None) -> Ending:
    report = _report(settings, steps, model)
    ending = Ending(report, keep(report, settings.out))
    try:
        # The UI's page of all artifacts lists the newest first. A run's own tab goes by their random ids.
        for page in reversed(pages(report)):
            create_markdown_artifact(page.markdown, key=page.key, description=page.description)
    except Exception as error:
        log.warning("The report is missing from the Prefect UI: %s", reason_for(error))
    _announce(ending)
    return ending


def _report(settings: Settings, steps: Sequence[Step[Any]], model: str | None) -> Report:
    subject = next((step.product for step in steps if isinstance(step.product, Subject)), None)
    if subject is not None:
        checked = identity(subject.checkpoint)
    else:
        checked = ModelIdentity(id=locate(model, settings.revision).id) if model else ModelIdentity()
    context = FlowRunContext.get()
    assert context is not None
    return assemble(
        [step.result for step in steps],
        model=checked,
        source=identity(subject.source) if subject and subject.source else None,
        environment=describe_environment(None if WITHOUT_DEVICE.issuperset(settings.stages) else settings.device),
        settings=settings.model_dump(mode="json"),
        seconds=(datetime.now(UTC) - context.start_time).total_seconds(),
    )


def _announce(ending: Ending) -> None:
    """A kernel run's event has its own name, so that nothing is ever promoted on one."""
    report, model = ending.report, ending.report.model
    emit_event(
        f"layerproof.{'checkpoint' if model.id else 'kernels'}.{report.verdict}",
        resource={
            "prefect.resource.id": f"layerproof.model.{model.id}" if model.id else "layerproof.kernels",
            "prefect.resource.name": model.id or report.environment.device,
        },
        payload={
            "verdict": report.verdict,
            "headline": headline(report),
            "model": model.id,
            "revision": model.revision,
            "fingerprint": model.fingerprint,
            "stages": {stage.name.value: stage.status for stage in report.stages},
            "errors": list(dict.fromkeys(finding.rule for finding in report.findings if finding.severity == "error")),
            "report": str(ending.folder or ""),
        },
    )
