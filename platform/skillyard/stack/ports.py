"""Finds ports on loopback."""

import errno
import secrets
import socket
from collections import deque

HOST = "127.0.0.1"

# Below the range that outgoing connections draw from, so none takes a server's port while it restarts.
_CANDIDATES = range(20_000, 32_768)
_picked: set[int] = set()
_markers: deque[socket.socket] = deque()
_MOST_MARKERS = 32


def why_unusable(port: int) -> str | None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError as error:
            return error.strerror
    return None


def free_port(preferred: int | None = None) -> int:
    if preferred is not None and not why_unusable(preferred):
        _picked.add(preferred)
        return preferred
    while True:
        _picked.add(port := secrets.choice([each for each in _CANDIDATES if each not in _picked]))
        if not why_unusable(port) and _mark(port):
            return port


def _mark(port: int) -> bool:
    """A server binds its port seconds later. Meanwhile, holding the same UDP port keeps other stacks off it."""
    marker = socket.socket(type=socket.SOCK_DGRAM)
    try:
        marker.bind((HOST, port))
    except OSError as error:
        marker.close()
        return error.errno != errno.EADDRINUSE
    _markers.append(marker)
    if len(_markers) > _MOST_MARKERS:
        _markers.popleft().close()
    return True
