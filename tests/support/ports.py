import socket

_held = []


def free_port():
    """It refuses connections until a server is told to use it. Meanwhile the system gives it to nobody else."""
    _held.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as servers do, and so one can bind beside it
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]
