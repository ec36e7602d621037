"""Passes bytes between TVM's client and a server, and cuts them off when the server falls silent.

TVM's client has no timeout, and some of its calls block while they hold Python's lock, so no thread
could end them. This file therefore runs as a process of its own, on the standard library alone.
"""

import select
import socket
import sys

# The exit statuses.
CLIENT_LEFT, SERVER_LEFT, SERVER_SILENT = 0, 3, 4
_CHUNK = 1 << 18
_ACCEPT_SECONDS = 60


def forward(client: socket.socket, server: socket.socket, first: float, later: float) -> int:
    """The server has `first` seconds for its greeting, and `later` for each other answer."""
    for end in (client, server):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        end.settimeout(later)
    poll = select.poll()
    poll.register(client, select.POLLIN)
    poll.register(server, select.POLLIN)
    patience, is_waiting = first, False
    while ready := poll.poll(patience * 1e3 if is_waiting else None):
        is_waiting = ready[0][0] == client.fileno()
        source, sink = (client, server) if is_waiting else (server, client)
        failed = source
        try:
            data = source.recv(_CHUNK)
            if data:
                failed = sink
                sink.sendall(data)
                patience = patience if is_waiting else later
                continue
        except TimeoutError:
            break
        except OSError:
            pass
        return SERVER_LEFT if failed is server else CLIENT_LEFT
    return SERVER_SILENT


if __name__ == "__main__":
    listener, upstream = (socket.socket(fileno=int(number)) for number in sys.argv[1:3])
    with listener:
        listener.settimeout(_ACCEPT_SECONDS)
        accepted, _ = listener.accept()
    sys.exit(forward(accepted, upstream, *map(float, sys.argv[3:5])))
