"""A client of the server at PREFECT_API_URL, with plain errors for when it cannot be used."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, get_current_settings, temporary_settings

from layerproof.core.errors import CannotRunError, TransientError, UsageError

T = TypeVar("T")

BUSY_SECONDS, BUSY_PAUSE_SECONDS = 90.0, 0.2


def api_url() -> str:
    if url := get_current_settings().api.url:
        return url
    raise UsageError(
        "PREFECT_API_URL is not set. Point it at your Prefect server, or start one with `layerproof up`, "
        "which prints the value."
    )


def run_url(run: UUID) -> str:
    return f"{get_current_settings().ui_url}/runs/flow-run/{run}"


@contextmanager
def connect() -> Iterator[SyncPrefectClient]:
    url = api_url()  # with none, Prefect would start a temporary server that no worker listens to
    try:
        with ExitStack() as stack:
            try:
                client = stack.enter_context(get_client(sync_client=True))
            except RuntimeError as error:  # Prefect asks for the server's version, and wraps what goes wrong
                raise error.__cause__ or CannotRunError(str(error)) from None
            yield client
    except httpx.HTTPStatusError as error:
        raise _error_for(url, error.response) from error
    except httpx.TransportError as error:
        raise TransientError(f"No answer from the Prefect server at {url}: {error}") from error


def retry_while_busy(request: Callable[[SyncPrefectClient], T]) -> T:
    """For a request that is safe to repeat.

    A server on SQLite answers 503 at once if anything else is writing. Prefect's client tries six times in a minute,
    and on a busy machine all six can be refused. Frequent tries find a gap.
    """
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}), connect() as client:
                return request(client)
        except TransientError as error:
            if isinstance(error.__cause__, httpx.ConnectError) or time.monotonic() > deadline:
                raise
        time.sleep(BUSY_PAUSE_SECONDS)


def _error_for(url: str, response: httpx.Response) -> Exception:
    match response.status_code:
        case 401 | 403:
            return UsageError(f"The Prefect server at {url} wants its password in PREFECT_API_AUTH_STRING.")
        case 404 | 405:
            return UsageError(f"There is no Prefect API at {url}. PREFECT_API_URL usually ends in /api.")
        case status:
            kind = TransientError if response.is_server_error else CannotRunError
            return kind(f"The Prefect server at {url} answered {status}: {response.text[:500]}")
