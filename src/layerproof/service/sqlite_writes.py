"""Makes every transaction wait for SQLite's write lock, in the servers that layerproof starts.

Most of Prefect's transactions are deferred, and read before they write. SQLite fails such a one at once if anything
else has written meanwhile. The server then answers 503, and a worker or an automation that gets six of those gives
up its run. An immediate transaction waits for its turn. Plain reads open no transaction, and do not wait.
"""

from typing import Any

from prefect.server.database.configurations import AioSqliteConfiguration


def wait_for_write_locks() -> None:
    """Call once in a process: it changes Prefect's class."""
    begin = AioSqliteConfiguration.begin_transaction

    def begin_immediate(self: AioSqliteConfiguration, session: Any, with_for_update: bool = False) -> Any:
        return begin(self, session, with_for_update=True)

    AioSqliteConfiguration.begin_transaction = begin_immediate  # type: ignore[method-assign]
