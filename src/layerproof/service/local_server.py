"""The server process of `layerproof up`: Prefect's API and UI, and beside them each run's report.html."""

import re
import sys

import uvicorn
from prefect.server.api.server import create_app
from prefect.settings import get_current_settings
from starlette.responses import FileResponse, PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from layerproof.service.definitions import LOOPBACK
from layerproof.service.server import REPORTS_PATH
from layerproof.service.sqlite_writes import wait_for_write_locks
from layerproof.store.home import area

REPORT = re.compile(rf"{REPORTS_PATH}/([\w-]{{1,255}}/[\w-]{{1,255}}/report\.html)", re.ASCII)


def with_reports(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        respond = app
        if scope["type"] == "http" and (match := REPORT.fullmatch(scope["path"])):
            file = area("reports").resolve() / match[1]
            is_kept = file.is_file() and file.resolve() == file  # a link could lead to any file
            respond = FileResponse(file) if is_kept else PlainTextResponse("There is no such report.", 404)
        await respond(scope, receive, send)

    return serve


if __name__ == "__main__":
    wait_for_write_locks()
    uvicorn.run(
        with_reports(create_app(final=True)),
        host=LOOPBACK,
        port=int(sys.argv[1]),
        timeout_keep_alive=get_current_settings().server.api.keepalive_timeout,
        log_level="warning",
    )
