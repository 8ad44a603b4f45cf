"""What the tasks of all stages share: retries, skipping, and a state that tells the stage's result."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from prefect import Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import TaskRun
from prefect.context import TaskRunContext
from prefect.states import Completed, Failed, State

from layerproof.checks.stage import conclude, run_stage, skipped
from layerproof.errors import TransientError
from layerproof.report.record import Outcome, StageResult
from layerproof.settings import Settings
from layerproof.stages import Stage, with_inputs
from layerproof.tasks.states import INCOMPLETE

Inputs = ParamSpec("Inputs")
Product = TypeVar("Product")


class Step(Generic[Product]):
    """A stage's result and what it made for later stages, if it got that far.

    Prefect walks every dataclass, model and container that a task is given, which for a checkpoint takes minutes.
    It leaves a plain class alone, and still draws the edge from the task that returned it.
    """

    def __init__(self, result: StageResult, product: Product | None = None) -> None:
        self.result = result
        self.product = product

    @property
    def stage(self) -> Stage:
        return self.result.summary.name


def uncached_task(function: Callable[Inputs, Product], name: str) -> Task[Inputs, Product]:
    """The checks keep their own results, keyed by content. Prefect is to hash and store nothing."""
    return task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)(function)


def with_retries(plain: Task[Inputs, Product], settings: Settings) -> Task[Inputs, Product]:
    delays = [settings.flow.retry_delay_seconds * 2**retry for retry in range(settings.flow.retries)]
    return plain.with_options(retries=len(delays), retry_delay_seconds=delays, retry_condition_fn=_is_transient)


def _is_transient(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    return isinstance(state.data, TransientError)


def stage_task(
    stage: Stage,
) -> Callable[
    [Callable[Concatenate[Settings, Inputs], Step[Product]]], Callable[Concatenate[Settings, Inputs], Step[Product]]
]:
    """Makes a function the task of `stage`. A stage that was not asked for gets no task run."""

    def decorate(
        body: Callable[Concatenate[Settings, Inputs], Step[Product]],
    ) -> Callable[Concatenate[Settings, Inputs], Step[Product]]:
        @functools.wraps(body)
        def stated(*args: Any, **kwargs: Any) -> State[Any]:
            return _state_of(body(*args, **kwargs))

        as_task = uncached_task(stated, stage.value)

        def call(settings: Settings, /, *args: Inputs.args, **kwargs: Inputs.kwargs) -> Step[Product]:
            if stage not in with_inputs(settings.stages):
                return Step(skipped(stage, "left out by --stages or the config"))
            state = with_retries(as_task, settings)(settings, *args, **kwargs, return_state=True)
            step: Step[Product] | BaseException = state.result(raise_on_failure=False)
            if isinstance(step, BaseException):
                raise step
            return step

        return call

    return decorate


def attempt(stage: Stage, settings: Settings, check: Callable[[], tuple[Outcome, Product]]) -> Step[Product]:
    """Runs a check inside its task. A transient fault is raised while there are retries left, and reported after."""
    product = None

    def outcome() -> Outcome:
        nonlocal product
        found, product = check()
        return found

    context = TaskRunContext.get()
    will_retry = context is not None and context.task_run.run_count <= context.task.retries
    result = run_stage(stage, settings, outcome, will_retry=will_retry)
    return Step(result, product)


def unfinished(stage: Stage, settings: Settings, reason: str) -> Step[Any]:
    return Step(conclude(stage, settings, Outcome(unfinished=reason), seconds=0))


def without_input(stage: Stage, settings: Settings, upstream: Step[Any]) -> Step[Any]:
    """A stage whose input was not made. It is skipped only if what went wrong already rules out a pass."""
    summary = upstream.result.summary
    if summary.status == "passed":
        return unfinished(stage, settings, f"{upstream.stage} left nothing to work on")
    if summary.status == "skipped":
        return Step(skipped(stage, str(summary.reason)))
    ended = "did not finish" if summary.status == "error" else "left nothing to work on"
    return Step(skipped(stage, f"{upstream.stage} {ended}"))


def _state_of(step: Step[Any]) -> State[Any]:
    """Findings are logged as each stage ends, hours before a large checkpoint's report."""
    summary, log = step.result.summary, get_run_logger()
    findings = step.result.outcome.findings
    for finding in findings:
        getattr(log, finding.severity)("%s: %s", finding.rule, finding.message)
    rules = ", ".join(dict.fromkeys(finding.rule for finding in findings)) or None
    match summary.status:
        case "passed":
            return Completed(data=step, message=rules)
        case "skipped":
            return Completed(data=step, name="Skipped", message=summary.reason)
        case "failed":
            return Failed(data=step, message=rules)
        case "error":
            return Failed(data=step, name=INCOMPLETE, message=summary.reason)
