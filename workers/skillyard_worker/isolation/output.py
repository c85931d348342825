"""A child's stdout and stderr, of which the head and the tail are kept."""

import asyncio
import fcntl
import os
from collections.abc import Iterable
from contextlib import suppress

from skillyard_worker.isolation.excerpts import join_ends
from skillyard_worker.isolation.kernel import LINUX

_PIPE_BYTES = 1024 * 1024
_READ_BYTES = 64 * 1024
_PAUSE_SECONDS = 0.005


class Output:
    def __init__(self, descriptor: int, limit: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor, self._limit = descriptor, limit
        self._head, self._tail, self._size = b"", b"", 0
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self._closed = False
        self._resume()

    def take(self, secrets: Iterable[str] = ()) -> str:
        """All that was written since the last time."""
        self._drain()
        head, tail, size = self._head, self._tail, self._size
        self._head, self._tail, self._size = b"", b"", 0
        if size <= self._limit:
            return (head + tail).decode(errors="replace")
        return join_ends(head.decode(errors="replace"), tail.decode(errors="replace"), secrets)

    def close(self) -> None:
        if not self._closed:
            self._drain()
            self._closed = True
            if self._pause:
                self._pause.cancel()
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)

    def _resume(self) -> None:
        self._loop.add_reader(self._descriptor, self._on_readable)

    def _on_readable(self) -> None:
        if not self._drain():
            self._loop.remove_reader(self._descriptor)
        elif self._size > self._limit:
            # A flood is taken in large, spaced gulps, so that it cannot occupy the event loop.
            self._loop.remove_reader(self._descriptor)
            self._pause = self._loop.call_later(_PAUSE_SECONDS, self._resume)
            if LINUX:
                with suppress(OSError):
                    fcntl.fcntl(self._descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def _drain(self) -> bool:
        """Reads at most a pipeful. False at the end of the stream."""
        for _ in range(0 if self._closed else _PIPE_BYTES // _READ_BYTES):
            try:
                data = os.read(self._descriptor, _READ_BYTES)
            except BlockingIOError:
                break
            self._keep(data)
            if len(data) < _READ_BYTES:
                return bool(data)
        return True

    def _keep(self, data: bytes) -> None:
        self._size += len(data)
        room = self._limit // 2 - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-(self._limit - self._limit // 2) :]
