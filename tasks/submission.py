"""Submits a stage as a Prefect task, with retries and a state that tells its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from prefect import Task, allow_failure, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import TaskRun
from prefect.context import TaskRunContext
from prefect.futures import PrefectFuture
from prefect.states import Completed, Failed, State

from layerproof.core.errors import TransientError
from layerproof.core.stages import Stage
from layerproof.pipeline.results import Results
from layerproof.pipeline.run import Run
from layerproof.service.definitions import INCOMPLETE
from layerproof.settings import Settings
from layerproof.stages.context import Context, StageFunction

MAX_DELAYS = 50  # Prefect takes no more, and repeats the last

# What the futures before a task give it. A task that raised, as for misuse, gives its exception.
Upstream = Sequence[Results | BaseException]


@dataclass(frozen=True)
class Branch:
    """The submitted stages up to some point of the graph."""

    tips: list[PrefectFuture[Any]]  # what the next stage waits for
    futures: set[PrefectFuture[Any]]  # the tips, and all before them

    @classmethod
    def joining(cls, branches: Sequence["Branch"]) -> "Branch":
        tips = dict.fromkeys(tip for branch in branches for tip in branch.tips)
        return cls(list(tips), {future for branch in branches for future in branch.futures})


def submit(stage: Stage, run: Run, *after: Branch, function: StageFunction | None = None) -> Branch:
    """The stage takes its inputs from the first branch. One that was not asked for gets no task run."""
    before = Branch.joining(after)
    if stage not in run.stages:
        return before

    def run_stage(upstream: Upstream) -> State[Any]:
        for earlier in upstream:
            if not isinstance(earlier, Results):
                return Completed(data=earlier, name="Skipped", message="an earlier stage ended the run")
        return _state_of(stage, run.stage(stage, joined(run, upstream), function, will_retry=will_retry()))

    future = with_retries(uncached_task(run_stage, stage.value), run.settings).submit(allow_failure(before.tips))
    return Branch([future], before.futures | {future})


def joined(run: Run, upstream: Upstream) -> Results:
    first, *others = [each for each in upstream if isinstance(each, Results)] or [Results(Context(run.settings))]
    return first.joined(*others)


def uncached_task(function: Callable[..., Any], name: str) -> Task[..., Any]:
    """The stages keep their own results, keyed by content. Prefect is to hash and store nothing."""
    return task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)(function)


def with_retries(plain: Task[..., Any], settings: Settings) -> Task[..., Any]:
    retries = settings.flow.retries
    delays = [settings.flow.retry_delay_seconds * 2**retry for retry in range(min(retries, MAX_DELAYS))]
    return plain.with_options(retries=retries, retry_delay_seconds=delays, retry_condition_fn=_is_transient)


def will_retry() -> bool:
    """Whether the running task has a retry left. On its last try, a transient fault is reported and not raised."""
    context = TaskRunContext.get()
    return context is not None and context.task_run.run_count <= context.task.retries


def _is_transient(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    return isinstance(state.data, TransientError)


def _state_of(stage: Stage, results: Results) -> State[Any]:
    """Findings are logged as each stage ends, hours before a large checkpoint's report."""
    summary, findings = results.stages[stage].summary, results.stages[stage].outcome.findings
    for finding in findings:
        getattr(get_run_logger(), finding.severity)("%s: %s", finding.rule, finding.message)
    rules = ", ".join(dict.fromkeys(finding.rule for finding in findings)) or None
    match summary.status:
        case "passed":
            return Completed(data=results, message=rules)
        case "skipped":
            return Completed(data=results, name="Skipped", message=summary.reason)
        case "failed":
            return Failed(data=results, message=rules)
        case "error":
            return Failed(data=results, name=INCOMPLETE, message=summary.reason)
