"""The last task of a run: one report, kept on disk, shown as artifacts and announced as an event."""

import logging
import os
import socket
from pathlib import Path
from uuid import UUID

from prefect import allow_failure, get_client, get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.filters import ArtifactFilter
from prefect.events import emit_event
from prefect.futures import as_completed
from prefect.runtime import flow_run

from layerproof.core.errors import reason_for
from layerproof.pipeline.run import Run
from layerproof.report.document import Line, Link, Name
from layerproof.report.headline import headline, model_key
from layerproof.report.history import keep
from layerproof.report.markdown import Page, pages, to_markdown
from layerproof.report.record import Report
from layerproof.service.server import REPORTS_URL
from layerproof.service.verdicts import IN_REPORT, figure_labels
from layerproof.store.home import home
from layerproof.tasks.submission import Branch, Upstream, joined, uncached_task

log = logging.getLogger(__name__)

TASK_NAME = "verdict"


class RunResult:
    """The report, and the folder of its files if they could be written. Not a dataclass: see `Results`."""

    def __init__(self, report: Report, folder: Path | None) -> None:
        self.report = report
        self.folder = folder
        self.flow_run = UUID(flow_run.id)


def verdict(run: Run, *after: Branch) -> RunResult:
    """Waits for every stage, passed or not. Misuse in one ends the run at once, and so stops the other branches."""
    graph = Branch.joining(after)
    for future in as_completed(list(graph.futures)):
        if isinstance(error := future.result(raise_on_failure=False), BaseException):
            raise error
    return uncached_task(_conclude, TASK_NAME)(run, allow_failure(graph.tips))


def withdraw_earlier_verdict() -> None:
    """Retry in the UI runs the same flow run again, and its Artifacts tab would show both reports."""
    if flow_run.run_count <= 1:
        return
    get_run_logger().info("This is try %d of this run. The log above is from earlier tries.", flow_run.run_count)
    with get_client(sync_client=True) as client:
        own = ArtifactFilter.model_validate({"flow_run_id": {"any_": [flow_run.id]}})
        for artifact in client.read_artifacts(artifact_filter=own):
            client.delete_artifact(artifact.id)


def _conclude(run: Run, upstream: Upstream) -> RunResult:
    report = run.report(joined(run, upstream))
    result = RunResult(report, keep(report, run.settings.out))
    for finding in report.findings:  # not all that the stages logged has stayed an error
        if finding.severity == "error":
            get_run_logger().error("%s%s: %s", IN_REPORT, finding.rule, finding.message)
    try:
        # The UI's page of all artifacts lists the newest first. A run's own tab goes by their random ids.
        for page in reversed([*pages(report), _files_page(result)]):
            create_markdown_artifact(page.markdown, key=page.key, description=page.description)
        with get_client(sync_client=True) as client:
            client.update_flow_run_labels(result.flow_run, {**figure_labels(report)})
    except Exception as error:
        log.warning("The report is missing from the Prefect UI: %s", reason_for(error))
    _announce(result)
    return result


def _files_page(result: RunResult) -> Page:
    """Where report.html is, which is also logged. It is a link only if something is known to serve the folder."""
    key = model_key(result.report.model.id)
    stored = f"{key}/{result.report.run}/report.html"
    file, host = home() / "reports" / stored, socket.gethostname()
    lines, served_at = [], os.environ.get(REPORTS_URL, "").rstrip("/")
    if served_at and file.is_file():
        lines.append(Line(Link("Open report.html", f"{served_at}/{stored}")))
        get_run_logger().info("The report: %s/%s", served_at, stored)
    if result.folder is None:
        lines.append(Line("The report's files could not be written. The run's log says why."))
    else:
        file = file if file.is_file() else result.folder / "report.html"
        lines.append(Line("It is on the host", Name(host), "with the report's other files, at", Name(str(file))))
        get_run_logger().info("The report is on %s, at %s", host, file)
    return Page(f"{key}-files", "report.html", to_markdown(lines))


def _announce(result: RunResult) -> None:
    """A kernel run's event has its own name, so that nothing is ever promoted on one."""
    report, model = result.report, result.report.model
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
            "report": str(result.folder or ""),
        },
    )
