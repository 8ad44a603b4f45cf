"""Makes the start of a run, and a redeployment, wait for SQLite's write lock, in the servers that layerproof starts.

Prefect reads the deployment and then writes, in one deferred transaction. SQLite fails such a transaction at
once if anything else has written meanwhile, and the user sees a 503. An immediate one waits for its turn.
"""

import re
from contextvars import ContextVar
from typing import Any

from prefect.server.database.configurations import AioSqliteConfiguration
from starlette.types import ASGIApp, Receive, Scope, Send

READS_THEN_WRITES = re.compile(
    r"POST /api/(flows/|flow_runs/|deployments/[\w-]+/create_flow_run)|PATCH /api/deployments/[\w-]+"
)

_will_write = ContextVar("will_write", default=False)


def waiting_for_locks(app: ASGIApp) -> ASGIApp:
    """Call once in a process: it changes Prefect's class."""
    begin = AioSqliteConfiguration.begin_transaction

    def begin_transaction(self: AioSqliteConfiguration, session: Any, with_for_update: bool = False) -> Any:
        return begin(self, session, with_for_update or _will_write.get())

    async def noting_writes(scope: Scope, receive: Receive, send: Send) -> None:
        _will_write.set(READS_THEN_WRITES.fullmatch(f"{scope.get('method')} {scope.get('path')}") is not None)
        await app(scope, receive, send)

    AioSqliteConfiguration.begin_transaction = begin_transaction  # type: ignore[method-assign]
    return noting_writes
