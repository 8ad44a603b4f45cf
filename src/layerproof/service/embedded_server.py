"""The process behind `embedded_server`: Prefect's API on an inherited socket, until SIGTERM or its parent's death."""

import gc
import os
import re
import signal
import socket
import sys
import threading
from typing import Any

import httpx

from layerproof.service.server import startup_lock

STATE_CHANGE = re.compile(r"/api/flow_runs/([\w-]+)/set_state")


def serve(listener: socket.socket) -> None:
    runs: set[str] = set()
    threading.Thread(target=_end_with_parent, args=[listener.getsockname(), runs], daemon=True).start()

    gc.disable()  # starting up makes millions of objects that all stay, and looking through them is wasted time
    import uvicorn
    from prefect.server.api.server import create_app

    from layerproof.service.sqlite_writes import wait_for_write_locks

    wait_for_write_locks()
    api = create_app(ephemeral=True, final=True)
    gc.freeze()
    gc.enable()

    async def noting_runs(scope: Any, receive: Any, send: Any) -> None:
        if match := STATE_CHANGE.fullmatch(scope.get("path", "")):
            runs.add(match[1])
        await api(scope, receive, send)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            with startup_lock():
                await super().startup(sockets)

    Server(uvicorn.Config(noting_runs, log_level="error", lifespan="on", timeout_graceful_shutdown=2)).run([listener])


def _end_with_parent(address: tuple[str, int], runs: set[str]) -> None:
    """Nothing else could ever end the run of a killed command, and it would show as Running for good."""
    sys.stdin.read()  # returns when the pipe's other end is closed
    crashed = {"state": {"type": "CRASHED", "name": "Crashed", "message": "The command was killed."}}
    try:
        with httpx.Client(base_url="http://{}:{}/api/flow_runs".format(*address), trust_env=False) as client:
            for run in tuple(runs):
                if client.get(run).json()["state_type"] == "RUNNING":
                    client.post(f"{run}/set_state", json=crashed)
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
