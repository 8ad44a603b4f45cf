"""The projections stage: a task that plans, a task per layer, and a task that judges them together."""

import time
from collections.abc import Sequence

from layerproof.checks.projections import Plan, judge, plan_layers
from layerproof.checks.stage import reason_for
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.stages import Stage
from layerproof.tasks.layers import Measured, measure_all
from layerproof.tasks.shard import Sharded
from layerproof.tasks.stage import Step, attempt, stage_task, uncached_task, without_input


class Layers:
    """The plan and every layer's measurements, or the reason why there are none."""

    def __init__(self, plan: Plan | None = None) -> None:
        self.plan = plan
        self.measured: list[Measured] = []
        self.failure: str | None = None
        self.started = time.monotonic()


def each_layer(settings: Settings, sharded: Step[Sharded]) -> Layers:
    layers = Layers()
    if Stage.PROJECTIONS not in settings.stages or sharded.product is None:
        return layers
    try:
        planned = uncached_task(_plan, "plan layers")(settings, sharded, return_state=True)
        layers = planned.result()
        assert layers.plan is not None
        layers.started, layers.measured = measure_all(settings, layers.plan.jobs, planned)
    except Exception as error:
        layers.failure = reason_for(error)
    return layers


def _plan(settings: Settings, sharded: Step[Sharded]) -> Layers:
    assert sharded.product is not None
    return Layers(plan_layers(sharded.product.shards, sharded.product.source, settings))


def projections(settings: Settings, sharded: Step[Sharded], layers: Layers) -> Step[None]:
    """The task is also given the measurements by themselves, which draws an edge from each layer."""
    return _judge(settings, sharded, layers, layers.measured)


@stage_task(Stage.PROJECTIONS)
def _judge(settings: Settings, sharded: Step[Sharded], layers: Layers, measured: Sequence[Measured]) -> Step[None]:
    if sharded.product is None:
        return without_input(Stage.PROJECTIONS, settings, sharded)

    def judge_all() -> tuple[Outcome, None]:
        if layers.plan is None or layers.failure is not None:
            return Outcome(unfinished=layers.failure or "no layer was planned"), None
        return judge(layers.plan, [layer.result for layer in measured], settings), None

    step = attempt(Stage.PROJECTIONS, settings, judge_all)
    step.result.summary.seconds = round(time.monotonic() - layers.started, 3)
    return step
