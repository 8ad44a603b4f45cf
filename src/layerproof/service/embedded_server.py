"""The process behind `embedded`: Prefect's API on an inherited socket, for as long as its standard input is open."""

import gc
import socket
import sys
import threading

from layerproof.service.server import startup_lock


def serve(listener: socket.socket) -> None:
    gc.disable()  # starting up makes millions of objects that all stay, and looking through them is wasted time
    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=True, final=True)
    gc.freeze()
    gc.enable()
    lock = startup_lock()

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            with lock:
                await super().startup(sockets)

    server = Server(uvicorn.Config(app, log_level="error", lifespan="on", timeout_graceful_shutdown=2))

    def stop_with_parent() -> None:
        sys.stdin.read()  # returns when the parent closes the pipe, or dies
        server.should_exit = True

    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run([listener])


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
