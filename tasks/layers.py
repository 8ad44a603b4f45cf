"""One task per layer, inside the projections task, on this machine's devices or on a Ray cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Generic, TypeVar

from prefect.context import TaskRunContext
from prefect.futures import wait
from prefect.states import Completed, Failed, State
from prefect.transactions import Transaction

from layerproof.core import progress
from layerproof.core.errors import UsageError, reason_for
from layerproof.core.gil import switching_threads_often
from layerproof.device.lease import first_in_line
from layerproof.service.definitions import INCOMPLETE
from layerproof.settings import Settings
from layerproof.stages.projections import layers_at_once
from layerproof.stages.projections.job import LayerJob
from layerproof.stages.projections.measurements import LayerResult
from layerproof.stages.projections.runner import measure_or_explain
from layerproof.tasks.cluster import holding_device, ray_runner
from layerproof.tasks.runner import NestedTaskRunner
from layerproof.tasks.submission import uncached_task, will_retry, with_retries

T = TypeVar("T")

POLL_SECONDS = 1.0


class Opaque(Generic[T]):
    """Prefect walks every dataclass and model that a task takes or gives, and a layer holds thousands."""

    def __init__(self, value: T) -> None:
        self.value = value


def measure_in_tasks(jobs: Sequence[LayerJob], settings: Settings) -> list[LayerResult]:
    layer = with_retries(uncached_task(_measure, "layer"), settings).with_options(task_run_name="{job.value.label}")
    is_local = settings.flow.ray_address is None
    parent = TaskRunContext.get()
    assert parent is not None
    with (
        first_in_line(settings.device) if is_local else nullcontext(),  # so that the checkpoint's own faults show early
        # Ray is sent the parent task with its parameters. Ours hold the whole checkpoint, so it gets a bare one.
        parent.model_copy(update={"task": layer, "parameters": {}}),
        NestedTaskRunner(layers_at_once(settings)) if is_local else ray_runner(settings) as runner,
        _outside_transaction(),
        switching_threads_often(),
        progress.track("projections", len(jobs)) as advance,
    ):
        futures = [runner.submit(layer, {"job": Opaque(job), "settings": settings}) for job in jobs]
        results = []
        for job, future in zip(jobs, futures, strict=True):
            while wait([future], POLL_SECONDS).not_done:
                advance(0)  # raises once the run is cancelled
            future.wait()
            results.append(_result(job, future.state))
            advance(1)
    return results


@contextmanager
def _outside_transaction() -> Iterator[None]:
    """Child tasks join their parent's transaction. An error finding would then turn every layer to RolledBack."""
    token = Transaction.__var__.set(None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        Transaction.__var__.reset(token)


def _measure(job: Opaque[LayerJob], settings: Settings) -> State[Any]:
    """Completed says that the layer was measured. Whether it passes is judged across all layers."""
    with holding_device(settings):
        result = measure_or_explain(job.value, settings, will_retry=will_retry())
    if result.unfinished is not None:
        return Failed(data=Opaque(result), name=INCOMPLETE, message=result.unfinished)
    return Completed(data=Opaque(result), name="Cached" if result.reused else "Completed")


def _result(job: LayerJob, state: State[Any]) -> LayerResult:
    returned = state.result(raise_on_failure=False) if state.is_final() else None
    if isinstance(returned, Opaque):
        return returned.value
    if isinstance(returned, UsageError):
        raise returned
    failure = reason_for(returned) if isinstance(returned, Exception) else state.message or state.name
    return LayerResult(module=job.module, unfinished=f"its task died ({failure})")
