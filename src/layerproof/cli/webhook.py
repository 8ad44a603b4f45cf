"""`layerproof webhook`."""

import contextlib
import logging
import os
import socket
from typing import Annotated

from cyclopts import Parameter

from layerproof.cli.deploy import WatchOption
from layerproof.cli.up import Port
from layerproof.core.errors import UsageError
from layerproof.service.definitions import LOOPBACK, WATCH
from layerproof.settings.watch import chosen_watch_list, load_watch_list

SECRET_VARIABLE = "LAYERPROOF_WEBHOOK_SECRET"  # not a flag, which any user of the machine could read
MAX_CONNECTIONS = 64


def webhook(
    *,
    host: Annotated[str, Parameter(help="The address to listen on.")] = LOOPBACK,
    port: Port = 4201,
    watch: WatchOption = None,
) -> int:
    """Receive the hub's webhooks, which must carry LAYERPROOF_WEBHOOK_SECRET, and start a watch run at once."""
    secret = os.environ.get(SECRET_VARIABLE, "").strip()
    if not secret:
        raise UsageError(f"{SECRET_VARIABLE} is not set. Give it the secret of your webhook on the hub.")

    import uvicorn

    from layerproof.service.client import api_url, connect
    from layerproof.service.launch import find_deployment
    from layerproof.service.webhook import receiver

    api_url()  # its absence is told now, and not at the first delivery
    if (file := chosen_watch_list(watch)) is None:
        with connect() as client:
            file = chosen_watch_list(find_deployment(client, WATCH).parameters.get("watch_list"))
    watch_list = load_watch_list(file)
    if not watch_list.repos and not watch_list.orgs:
        raise UsageError("The watch list names no repo and no organisation, so every webhook would be ignored.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    logging.getLogger("layerproof.service.webhook").setLevel(logging.INFO)
    print(f"Receiving webhooks at http://{host}:{listener.getsockname()[1]}/", flush=True)
    config = uvicorn.Config(receiver(secret, file), limit_concurrency=MAX_CONNECTIONS, log_config=None)
    with listener, contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
    return 0
