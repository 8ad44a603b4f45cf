"""The task that pins a revision and brings its files here."""

from prefect import get_client
from prefect.runtime import flow_run

from layerproof.checks import fetch as check
from layerproof.report.headline import model_name
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.stages import Stage
from layerproof.tasks.stage import Step, attempt, stage_task


@stage_task(Stage.FETCH)
def fetch(settings: Settings, model: str) -> Step[check.Subject]:
    def pin_and_fetch() -> tuple[Outcome, check.Subject]:
        request = check.resolve(model, settings)
        with get_client(sync_client=True) as client:
            client.set_flow_run_name(flow_run.id, model_name(request.model.identity))
        return check.fetch(request, settings)

    return attempt(Stage.FETCH, settings, pin_and_fetch)
