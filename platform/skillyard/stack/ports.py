"""Finds ports on loopback."""

import secrets
import socket

HOST = "127.0.0.1"

# Below the range that outgoing connections draw from, so none takes a server's port while it restarts.
_CANDIDATES = range(20_000, 32_768)
_picked: set[int] = set()


def why_unusable(port: int) -> str | None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError as error:
            return error.strerror
    return None


def free_port(preferred: int | None = None) -> int:
    port = preferred
    while port is None or why_unusable(port):
        port = secrets.choice([candidate for candidate in _CANDIDATES if candidate not in _picked])
    _picked.add(port)
    return port
