"""Server-sent events. They are split as bytes, because JSON text may hold what `str` takes for a line's end."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import httpx2

EVENT_STREAM = "text/event-stream"

OnProgress = Callable[[dict[str, Any]], object]


def is_stream(response: httpx2.Response) -> bool:
    return bool(response.headers.get("content-type", "").startswith(EVENT_STREAM))


class Events:
    """Reads Skillyard's own streams, where an event has one line of data."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._name = b""

    def feed(self, chunk: bytes) -> Iterator[tuple[bytes, bytes]]:
        """The name and data of each event that `chunk` completes."""
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            field, _, value = bytes(self._line + end).partition(b":")
            self._line.clear()
            if field == b"event":
                self._name = value.strip()
            elif field == b"data" and value.strip():
                yield self._name, value.strip()
        self._line += rest


class Progress:
    """Passes a reply's progress events on, and keeps its result."""

    def __init__(self, on_progress: OnProgress) -> None:
        self._on_progress = on_progress
        self._events = Events()
        self._result: bytes | None = None

    def feed(self, chunk: bytes) -> None:
        for name, data in self._events.feed(chunk):
            if name == b"progress":
                self._on_progress(json.loads(data))
            elif name == b"result":
                self._result = data

    def reply(self) -> httpx2.Response:
        """What the server would have sent without a stream."""
        if self._result is None:
            raise httpx2.ReadError("the stream ended before its result")
        return httpx2.Response(200, content=self._result)
