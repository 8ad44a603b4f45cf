"""What both flows share: a server to run on, checked settings, and a Prefect state for every way that a run ends."""

import functools
import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ParamSpec
from uuid import UUID

from prefect import Flow
from prefect.context import FlowRunContext
from prefect.exceptions import TerminationSignal
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelled, Completed, Failed, State

from layerproof.core.errors import CannotRunError, LayerproofError, UsageError, reason_for
from layerproof.core.gc_pause import infrequent_gc
from layerproof.core.paths import expanded
from layerproof.flows.interrupts import unmasking_interrupts
from layerproof.flows.paths import refuse_relative_paths, with_advice
from layerproof.flows.trust import on_this_worker
from layerproof.pipeline.preflight import preflight
from layerproof.pipeline.run import run_scope
from layerproof.pipeline.warm_up import warming_up
from layerproof.report.files import remove_report
from layerproof.report.headline import headline
from layerproof.service.connection import await_task_runs, server_for_caller
from layerproof.service.definitions import INCOMPLETE, MISUSE
from layerproof.settings import Settings
from layerproof.settings.loading import parse, worker_settings
from layerproof.tasks.logs import logging_to_prefect
from layerproof.tasks.naming import name_unless_given
from layerproof.tasks.notification import load_block, notify
from layerproof.tasks.progress import progress_artifact
from layerproof.tasks.runner import DaemonTaskRunner
from layerproof.tasks.verdict import TASK_NAME, RunResult, withdraw_earlier_verdict
from layerproof.tasks.watchdog import is_cancelled, start_watchdog

Parameters = ParamSpec("Parameters")


class NoPassError(LayerproofError):
    """What a Python caller of a flow gets for a report that is not a pass."""

    def __init__(self, result: RunResult) -> None:
        super().__init__(headline(result.report))
        self.result = result


class SupervisedFlow(Flow[Parameters, Any]):
    """Called from plain Python, it finds or starts a server as the command does. A subflow uses its parent's."""

    def __call__(self, *args: Any, return_state: bool = False, **kwargs: Any) -> Any:  # type: ignore[override]
        call: Callable[..., Any] = super().__call__
        if FlowRunContext.get() is not None:
            return call(*args, return_state=return_state, **kwargs)
        with server_for_caller() as embedded:
            state = call(*args, return_state=True, **kwargs)
            if embedded:
                with suppress(LayerproofError):  # a run with no report has no last task to wait for
                    await_task_runs(result_of(state).flow_run, last=TASK_NAME)
        return state if return_state else state.result()

    def with_options(self, **options: Any) -> Flow[Parameters, Any]:
        changed = super().with_options(**options)
        changed.__class__ = type(self)  # Prefect makes a plain Flow
        return changed


def supervised_flow(name: str) -> Callable[[Callable[Parameters, RunResult]], Flow[Parameters, Any]]:
    """Makes a flow of a graph that takes `settings`. Its run is Completed only for a pass."""

    def decorate(graph: Callable[Parameters, RunResult]) -> Flow[Parameters, Any]:
        @functools.wraps(graph)
        def supervised(*args: Parameters.args, **kwargs: Parameters.kwargs) -> State[Any]:
            start_watchdog()
            logging.getLogger("prefect.flow_runs").addFilter(_is_not_a_verdict)  # it must outlast the flow
            call = inspect.signature(graph).bind(*args, **kwargs)
            call.apply_defaults()
            with logging_to_prefect(), infrequent_gc():
                return _run(graph, call.arguments)

        return SupervisedFlow(
            supervised,
            name=name,
            flow_run_name=_run_name,
            task_runner=DaemonTaskRunner(),
            validate_parameters=False,  # or bad ones would end in a state named Failed, which means a bad checkpoint
            persist_result=False,
        )

    return decorate


def result_of(state: State[Any]) -> RunResult:
    """The report of a run in this process, pass or not. A run that made none raises its cause."""
    try:
        result: RunResult = state.result()
    except NoPassError as error:
        return error.result
    return result


def _run_name() -> str:
    """Until `fetch` adds the revision."""
    return name_unless_given(str(flow_run.parameters.get("model") or flow_run.flow_name))


def _run(graph: Callable[..., RunResult], parameters: dict[str, Any]) -> State[Any]:
    block, deployed = None, deployment.id is not None
    try:
        remove_report(_out_of(parameters["settings"], deployed))
        withdraw_earlier_verdict()
        if deployed:
            block = load_block(worker_settings())  # first, so that refused parameters are notified too
            refuse_relative_paths(parameters)
        settings = parse(Settings, parameters["settings"], origin="the run's parameters")
        if deployed:
            settings = on_this_worker(settings)
        block = load_block(settings)
        if not isinstance(parameters.get("model", ""), str):
            raise UsageError(f"The run's model is {parameters['model']!r}. Give org/name or a folder, as text.")
        preflight(settings)
        # A Ray worker on this machine would wait for ever for a GPU that the run kept after a kernel stage.
        keep_warm = settings.flow.ray_address is None
        with unmasking_interrupts(), warming_up(settings.stages), progress_artifact(), run_scope(keep_warm=keep_warm):
            state = _state_of(graph(**parameters | {"settings": settings}))
    except UsageError as error:
        misuse = with_advice(error, parameters) if deployed else error
        state = Failed(name=MISUSE, message=str(misuse), data=misuse)
    except Exception as error:
        state = _incomplete(reason_for(error))
    except SystemExit as error:  # or some library would choose the command's exit code
        state = _incomplete(f"Something called exit({error.code!r}) in the middle of the run.")
    except TerminationSignal:
        # A worker gives a run one second to acknowledge a cancellation. After that, Prefect takes SIGTERM for a crash.
        if not (deployed and is_cancelled(UUID(flow_run.id))):
            raise
        state = Cancelled(message="It was cancelled.", data=CannotRunError("The run was cancelled."))
    if block is not None and state.is_failed():
        notify(block, str(state.message))
    return state


def _out_of(settings: object, deployed: bool) -> Path | None:
    """The report's folder, whatever else is wrong with the settings."""
    out = settings.get("out") if isinstance(settings, dict) else getattr(settings, "out", None)
    if isinstance(out, str | Path):
        return expanded(out)
    return worker_settings().out if deployed else None


def _state_of(result: RunResult) -> State[Any]:
    message = headline(result.report)
    if result.report.verdict == "pass":
        return Completed(message=message, data=result)
    name = "Failed" if result.report.verdict == "fail" else INCOMPLETE
    return Failed(name=name, message=message, data=NoPassError(result))


def _incomplete(reason: str) -> State[Any]:
    return Failed(name=INCOMPLETE, message=reason, data=CannotRunError(reason))


def _is_not_a_verdict(record: logging.LogRecord) -> bool:
    """A deployed run raises its failed state once more, and Prefect would log that as a crash, with a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], LayerproofError))
