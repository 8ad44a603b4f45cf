"""One task per layer, on this machine's devices or on a Ray cluster."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from prefect import Task
from prefect.client.schemas.objects import RunInput, TaskRunResult
from prefect.states import Completed, Failed, State
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner
from prefect.utilities.engine import link_state_to_task_run_result

from layerproof import progress
from layerproof.checks.projections import LayerJob, LayerResult, measure_layer
from layerproof.checks.stage import reason_for
from layerproof.device.inventory import devices
from layerproof.device.lease import release_devices
from layerproof.settings import Settings
from layerproof.tasks.cluster import holding_device, ray_runner
from layerproof.tasks.stage import uncached_task, with_retries
from layerproof.tasks.states import INCOMPLETE


class Layer:
    """A job in a plain class, for the reason that `Step` is one."""

    def __init__(self, job: LayerJob) -> None:
        self.job = job


class Measured:
    """A layer's result, in a plain class too."""

    def __init__(self, result: LayerResult) -> None:
        self.result = result


def _measure(layer: Layer, settings: Settings) -> State[Any]:
    """Completed says that the layer was measured. Whether it is sound is judged across all layers."""
    with holding_device(settings):
        result = measure_layer(layer.job, settings)
    if result.unfinished is not None:
        return Failed(data=Measured(result), name=INCOMPLETE, message=result.unfinished)
    return Completed(data=Measured(result), name="Cached" if result.reused else "Completed")


def measure_all(settings: Settings, jobs: Sequence[LayerJob], planned: State[Any]) -> tuple[float, list[Measured]]:
    """When the first layer started, and what came of each. Waits for every layer, however the others end."""
    assert planned.state_details.task_run_id is not None
    edge: dict[str, set[RunInput]] = {"layer": {TaskRunResult(id=planned.state_details.task_run_id)}}
    layer_task: Task[..., Any] = with_retries(uncached_task(_measure, "layer"), settings)
    layer_task = layer_task.with_options(task_run_name="{layer.job.label}")
    runner = _local_runner(settings) if settings.flow.ray_address is None else ray_runner(settings)
    measured = []
    with runner as running, progress.track("projections", len(jobs)) as advance:
        started = time.monotonic()
        futures = [
            running.submit(layer_task, {"layer": Layer(job), "settings": settings}, dependencies=edge) for job in jobs
        ]
        for job, future in zip(jobs, futures, strict=True):
            future.wait()
            measured.append(_collect(job, future.state))
            advance(1)
    return started, measured


def _collect(job: LayerJob, state: State[Any]) -> Measured:
    returned = state.result(raise_on_failure=False) if state.is_final() else None
    if not isinstance(returned, Measured):
        failure = reason_for(returned) if isinstance(returned, Exception) else state.message or state.name
        returned = Measured(LayerResult(module=job.module, unfinished=f"its task died ({failure})"))
    link_state_to_task_run_result(state, returned)  # draws the edge to the task that takes it
    return returned


@contextmanager
def _local_runner(settings: Settings) -> Iterator[TaskRunner[Any]]:
    # With one task more than devices, Prefect's bookkeeping for the next layer is done while a device is busy.
    with ThreadPoolTaskRunner[Any](max_workers=len(devices(settings.device)) + 1) as runner:
        try:
            yield runner
        except BaseException:
            # A cancelled run. The runner waits for its threads, and they for their devices, each in its turn.
            cancelling = threading.Thread(target=runner.cancel_all)
            cancelling.start()
            while cancelling.is_alive():
                release_devices()
                cancelling.join(0.1)
            raise
