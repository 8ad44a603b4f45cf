"""The watcher's tasks, one for each entry of the watch list, so that no entry can hold up another."""

import contextvars
import time
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from pebble import concurrent
from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed, Failed, State

from layerproof.core.errors import reason_for
from layerproof.service.attempts import MAX_ATTEMPTS, attempt_number, retryable_runs
from layerproof.service.client import retry_while_busy
from layerproof.service.definitions import INCOMPLETE
from layerproof.service.launch import start_validation
from layerproof.service.series import publish_series
from layerproof.service.watcher.poll import PollResult, Ready, poll, record_runs
from layerproof.service.watcher.snapshot import why_absent
from layerproof.service.watcher.state import current_state
from layerproof.settings.watch import WatchedEntry, WatchList

POLL_TIMEOUT_SECONDS = 600  # after this an entry is taken to hang, as a lost network disk does
MAX_WAIT_SECONDS = 180  # the schedule's interval: a longer wait is left to a later run


@task(name="poll", task_run_name="{entry}", cache_policy=NO_CACHE, persist_result=False)
def poll_entry(entry: WatchedEntry, watch_list: WatchList, repo: str | None) -> list[PollResult]:
    """Starts a validation of each checkpoint that is ready, and waits for those that are about to be."""
    found, started = _poll_once(entry, watch_list, repo), {}
    if wait := max(map(_short_wait, found), default=0):
        # Workers take runs in the order of their making, so none is made ahead of one that is about to be ready.
        early = _start(entry, list(takewhile(lambda result: not _short_wait(result), found)))
        started = {result.name: result for result in early if result.status == "started"}
        time.sleep(wait)
        found = _poll_once(entry, watch_list, repo)
    results = [*started.values(), *(result for result in _start(entry, found) if result.name not in started)]
    if not results:
        get_run_logger().info("%s: no checkpoint matches", entry)
    for result in results:
        if result.status != "unchanged":
            log = get_run_logger().error if result.status == "failed" else get_run_logger().info
            log("%s: %s: %s", result.name, result.status, result.detail)
    return results


@task(name="series", task_run_name="series", cache_policy=NO_CACHE, persist_result=False)
def update_series(watch_list: WatchList) -> list[PollResult]:
    """Returns its failure, if any, for the run's message."""
    try:
        retry_while_busy(lambda client: publish_series(client, watch_list))
    except Exception as error:
        return [PollResult("failed", "The series and the board", reason_for(error))]
    return []


def summary(results: Sequence[PollResult]) -> State[Any]:
    counts = Counter(result.status for result in results)
    message = ", ".join(f"{count} {status}" for status, count in sorted(counts.items())) or "no checkpoints"
    if failed := next((result for result in results if result.status == "failed"), None):
        return Failed(name=INCOMPLETE, message=f"{message}. {failed.name}: {failed.detail}")
    if stalled := next((result for result in results if result.status == "waiting" and not result.settles_in), None):
        message += f". {stalled.name}: {stalled.detail}"
    return Completed(message=message)


def _short_wait(result: PollResult | Ready) -> float:
    return result.settles_in if isinstance(result, PollResult) and result.settles_in <= MAX_WAIT_SECONDS else 0


def _poll_once(entry: WatchedEntry, watch_list: WatchList, repo: str | None) -> list[PollResult | Ready]:
    polled = None
    try:
        # In a daemon thread, because a read that hangs cannot be interrupted, only left behind.
        in_thread = concurrent.thread(contextvars.copy_context().run)
        polled = in_thread(poll, entry, watch_list, datetime.now(UTC), repo, _runs_to_retry(entry))
        found: list[PollResult | Ready] = polled.result(POLL_TIMEOUT_SECONDS)
    except Exception as error:
        reason = f"no answer within {POLL_TIMEOUT_SECONDS} s" if polled and not polled.done() else reason_for(error)
        return [PollResult("failed", str(entry), reason)]
    return found


def _runs_to_retry(entry: WatchedEntry) -> set[str]:
    """The state counts retries too, since the server's count starts again whenever the source or a setting changes."""
    own = [seen for seen in current_state().checkpoints.values() if seen.entry == str(entry)]
    runs = [seen.run for seen in own if seen.run and seen.retries < MAX_ATTEMPTS - 1]
    return retry_while_busy(lambda client: retryable_runs(client, runs)) if runs else set()


def _start(entry: WatchedEntry, found: Sequence[PollResult | Ready]) -> list[PollResult]:
    results, runs = [], []
    for ready in found:
        if isinstance(ready, PollResult):
            results.append(ready)
            continue
        try:
            settings = entry.run_settings(ready.candidate.wildcard)
            # The attempts come minutes apart, and a source may be hours behind. So the last is kept for it.
            is_last = ready.earlier_attempts == MAX_ATTEMPTS - 1
            if is_last and settings.source and (why := why_absent(settings.source, ready.snapshot)):
                results.append(PollResult("waiting", ready.candidate.key, f"its last attempt needs the source: {why}"))
                continue
            launch = start_validation(ready.snapshot, settings, by="watcher")
        except Exception as error:
            results.append(PollResult("failed", ready.candidate.key, reason_for(error)))
            continue
        runs.append((ready, str(launch.run.id)))
        detail = f"run {launch.run.id}, attempt {attempt_number(launch.run)}"
        results.append(PollResult("started" if launch.is_new else "unchanged", ready.candidate.key, detail))
    if runs:
        record_runs(runs)
    return results
