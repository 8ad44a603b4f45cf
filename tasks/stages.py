"""The task of each stage. Calling one submits it, and returns at once."""

from dataclasses import replace
from functools import partial

from prefect import get_client
from prefect.runtime import deployment, flow_run

from layerproof.core.errors import LayerproofError, TransientError
from layerproof.core.stages import Stage
from layerproof.pipeline.run import Run
from layerproof.report.headline import model_name
from layerproof.report.record import Outcome
from layerproof.stages import fetch as fetch_stage
from layerproof.stages import projections as projections_stage
from layerproof.stages import shard as shard_stage
from layerproof.stages.context import Context
from layerproof.stages.projections.during_sharding import EarlyMeasurement
from layerproof.tasks.layers import measure_in_tasks
from layerproof.tasks.submission import Branch, submit, will_retry


def fetch(run: Run) -> Branch:
    """Pins the model inside the task, where a hub that does not answer is asked again."""

    def pin_and_fetch(context: Context) -> tuple[Outcome, Context]:
        assert run.model is not None
        request = fetch_stage.resolve(run.model, run.settings, _can_do_without_source)
        with get_client(sync_client=True) as client:
            if flow_run.name == run.model:  # or else it has a better name already
                client.set_flow_run_name(flow_run.id, model_name(request.model.identity))
        return fetch_stage.run(replace(context, request=request), _can_do_without_source)

    return submit(Stage.FETCH, run, function=pin_and_fetch)


def _can_do_without_source(error: LayerproofError) -> bool:
    """At a terminal, a source that is not there is a typing mistake. In a deployed run, it may not be written yet."""
    return deployment.id is not None and not (isinstance(error, TransientError) and will_retry())


def shard(run: Run, after: Branch) -> Branch:
    measure_early = (
        partial(EarlyMeasurement, measure_layers=measure_in_tasks) if Stage.PROJECTIONS in run.stages else None
    )
    return submit(Stage.SHARD, run, after, function=partial(shard_stage.run, measure_early=measure_early))


structure = partial(submit, Stage.STRUCTURE)
engine = partial(submit, Stage.ENGINE)
projections = partial(
    submit, Stage.PROJECTIONS, function=partial(projections_stage.run, measure_layers=measure_in_tasks)
)
attention = partial(submit, Stage.ATTENTION)
mla = partial(submit, Stage.MLA)
flex = partial(submit, Stage.FLEX)
linear = partial(submit, Stage.LINEAR)
generation = partial(submit, Stage.GENERATION)
quality = partial(submit, Stage.QUALITY)
serving = partial(submit, Stage.SERVING)
