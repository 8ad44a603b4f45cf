"""The runs of one checkpoint with one set of settings, and which of them deserve another.

The first has the idempotency key `layerproof DIGEST`, the second `layerproof DIGEST #2`, and so on. So the server
holds the count, and makes each attempt once however many ask.
"""

from collections.abc import Sequence
from itertools import count
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun

from layerproof import __version__
from layerproof.service.definitions import INCOMPLETE
from layerproof.store.cache import code_version

MAX_ATTEMPTS = 3  # by the watcher. A fault that three runs meet needs a person.
PAGE = 200  # the most that Prefect's API returns at once
VERSION = "layerproof"  # the key, in a run's context, of the version that started it


def this_version() -> str:
    return f"{__version__}+{code_version()}"


def attempt_key(key: str, number: int) -> str:
    """`key` is that of any attempt."""
    first = key.partition(" #")[0]
    return first if number == 1 else f"{first} #{number}"


def attempt_number(run: FlowRun) -> int:
    number = (run.idempotency_key or "").partition(" #")[2]
    return int(number) if number.isdecimal() else 1


def read_attempts(client: SyncPrefectClient, key: str) -> list[FlowRun]:
    """Oldest first, less any that were deleted."""
    runs: list[FlowRun] = []
    for start in count(1, PAGE):
        runs += read_runs(client, "idempotency_key", [attempt_key(key, start + step) for step in range(PAGE)])
        if all(attempt_number(run) < start + PAGE - 1 for run in runs):
            break
    return sorted(runs, key=attempt_number)


def last_attempts(client: SyncPrefectClient, ids: Sequence[str]) -> dict[str, FlowRun]:
    """For each run that is still on the server, the run that has since taken its place, or else itself."""
    last = newest = {str(run.id): run for run in read_runs(client, "id", ids)}
    while newest:
        keys = {id: attempt_key(run.idempotency_key or "", attempt_number(run) + 1) for id, run in newest.items()}
        found = {run.idempotency_key: run for run in read_runs(client, "idempotency_key", list(keys.values()))}
        newest = {id: found[key] for id, key in keys.items() if key in found}
        last = last | newest
    return last


def is_unfinished(client: SyncPrefectClient, run: FlowRun) -> bool:
    """Whether it crashed or was incomplete. A run that died while it was being cancelled counts as cancelled."""
    if run.state is not None and run.state.is_crashed():
        states = sorted(client.read_flow_run_states(run.id), key=lambda state: state.timestamp)
        return not any(state.is_cancelling() or state.is_cancelled() for state in states[-2:])
    return run.state_name == INCOMPLETE


def is_retryable(client: SyncPrefectClient, run: FlowRun) -> bool:
    """Whether the watcher tries it again."""
    if run.state_name == INCOMPLETE and VERSION not in run.context:
        return False  # it is from before there were retries, and an upgrade is not to redo old checkpoints
    return attempt_number(run) < MAX_ATTEMPTS and is_unfinished(client, run)


def retryable_runs(client: SyncPrefectClient, ids: Sequence[str]) -> set[str]:
    ended_badly = read_runs(client, "id", ids, state={"name": {"any_": ["Crashed", INCOMPLETE]}})
    return {str(run.id) for run in ended_badly if is_retryable(client, run)}


def read_runs(client: SyncPrefectClient, field: str, values: Sequence[str], **filters: Any) -> list[FlowRun]:
    """The runs whose `field` has one of the `values`."""
    pages = ({field: {"any_": values[start : start + PAGE]}, **filters} for start in range(0, len(values), PAGE))
    return [run for page in pages for run in client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(page))]
