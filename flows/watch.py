"""The watcher: polls every entry of the watch list in parallel. It needs no GPU and imports no torch."""

from typing import Any

from prefect import flow
from prefect.runtime import deployment, flow_run
from prefect.states import Completed, Failed, State

from layerproof.core.errors import UsageError
from layerproof.flows.paths import ADVICE
from layerproof.service.definitions import MISUSE, WATCH
from layerproof.settings.watch import load_watch_list
from layerproof.tasks.logs import logging_to_prefect
from layerproof.tasks.naming import name_unless_given
from layerproof.tasks.watch import poll_entry, summary, update_series


def _run_name() -> str:
    if flow_run.parameters.get("series_only"):
        return name_unless_given("update the series")
    return name_unless_given(f"watch {flow_run.parameters.get('repo') or 'everything'}")


@flow(name=WATCH, flow_run_name=_run_name, persist_result=False)
def watch_checkpoints(watch_list: str | None = None, repo: str | None = None, series_only: bool = False) -> State[Any]:
    """Start one validation for each new checkpoint, once its upload or copy has finished.

    Args:
        watch_list: An absolute path on the worker. With none, its LAYERPROOF_WATCH_LIST, or else configs/watch.yaml.
        repo: Poll only this hub repo, which the list must cover.
        series_only: Poll nothing, and only bring the series and the board up to date.
    """
    try:
        watched = load_watch_list(watch_list)
        entries = watched.covering(repo) if repo else watched.watched
        if repo and not entries:
            raise UsageError(f"The watch list does not cover {repo}.")
    except UsageError as error:
        is_lost = deployment.id and watch_list and not watch_list.startswith(("/", "~"))
        return Failed(name=MISUSE, message=f"{error} {ADVICE}" if is_lost else str(error))
    with logging_to_prefect():
        polls = [] if series_only else [poll_entry.submit(entry, watched, repo or None) for entry in entries]
        results = [result for future in polls for result in future.result()]
        results += update_series(watched)
    return summary(results) if results or not series_only else Completed(message="The series are up to date.")
