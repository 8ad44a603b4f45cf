"""What the server knows of a deployed run's result: its verdict, errors and figures. No disk need be shared."""

import logging
import time
from typing import Any
from uuid import UUID

from prefect.client.schemas.filters import LogFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.exceptions import ObjectNotFound

from layerproof.core.catalogue import catalogue
from layerproof.core.errors import CannotRunError, TransientError
from layerproof.core.stages import Stage
from layerproof.report.ranking import SQNR
from layerproof.report.record import EXIT_CODES, EXIT_MISUSE, Report, Verdict
from layerproof.service.client import connect
from layerproof.service.definitions import INCOMPLETE, MISUSE

MEAN_KL, WORST_SQNR = "layerproof.mean-kl", "layerproof.worst-sqnr-db"  # labels of a run
IN_REPORT = "In the report, "  # begins each line of a run's log that gives one of its final errors
POLL_SECONDS = 2.0
MAX_OUTAGE_SECONDS = 600  # a run outlives a restart of its server, so the wait for it should too


def final_state(run: UUID, timeout: float | None) -> State[Any]:
    started = answered = time.monotonic()
    while True:
        try:
            state = _read_state(run)
            if state and state.is_final():
                return state
            answered = time.monotonic()
        except TransientError:
            if time.monotonic() - answered > MAX_OUTAGE_SECONDS:
                raise
        if timeout is not None and time.monotonic() - started >= timeout:
            raise CannotRunError(
                f"The run has not ended within {timeout:g} s. It goes on; the same command waits again."
            )
        time.sleep(POLL_SECONDS)


def stated_verdict(state: State[Any]) -> Verdict | None:
    """The message is the report's headline. A state that Prefect or a person has set has none, and is no verdict."""
    word = (state.message or "").partition("  ")[0]
    if state.is_completed() and word == "PASS":
        return "pass"
    if state.is_failed() and word == "FAIL":
        return "fail"
    return "incomplete" if state.name == INCOMPLETE and word == "INCOMPLETE" else None


def exit_code(state: State[Any]) -> int:
    return EXIT_MISUSE if state.name == MISUSE else EXIT_CODES[stated_verdict(state) or "incomplete"]


def figure_labels(report: Report) -> dict[str, str]:
    """As text, because JSON has no NaN. One that was not measured is empty, to replace that of an earlier try."""
    figures = {MEAN_KL: report.metric(Stage.QUALITY, "mean_kl"), WORST_SQNR: SQNR.worst(report.projections)}
    return {label: "" if value is None else str(value) for label, value in figures.items()}


def labelled_figures(run: FlowRun) -> list[float | None]:
    """Its mean KL divergence and its worst SQNR."""
    return [float(text) if (text := run.labels.get(label)) else None for label in (MEAN_KL, WORST_SQNR)]


def errors_of(run: UUID) -> list[str]:
    """The error findings of its last try as `rule: message`, from its log: the report's files are on the worker.

    They are the report's or, if the run made none, those that its stages logged.
    """
    wanted: dict[str, Any] = {"flow_run_id": {"any_": [run]}, "level": {"ge_": logging.ERROR}}
    try:
        with connect() as client:
            starts = sorted(state.timestamp for state in client.read_flow_run_states(run) if state.is_running())
            if len(starts) > 1:
                wanted["timestamp"] = {"after_": starts[-1]}
            logs = client.read_logs(LogFilter.model_validate(wanted))
    except CannotRunError:  # the verdict is known, and its exit code must not be lost
        return []
    final = [log.message.removeprefix(IN_REPORT) for log in logs if log.message.startswith(IN_REPORT)]
    return final or [log.message for log in logs if log.message.partition(": ")[0] in catalogue()]


def _read_state(run: UUID) -> State[Any] | None:
    with connect() as client:
        try:
            return client.read_flow_run(run).state
        except ObjectNotFound:
            raise CannotRunError("The run was deleted before it ended.") from None
