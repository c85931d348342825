"""A runner's socket to the supervisor. It carries jobs in, reports out, and `ctx` requests and their replies.

`ctx` calls `ChannelLink.ask`, which sends a numbered frame. `CtxRequests` in `isolation/runner.py` answers it,
and `Channel` routes the reply back to the link.
"""

import itertools
import json
import os
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from operator import getitem
from queue import SimpleQueue
from typing import Any

from skillyard.errors import SkillyardError, TooLarge
from skillyard.sdk import jsonvalues
from skillyard_worker.isolation.inside.prefetched import Prefetched
from skillyard_worker.isolation.wire import ENVELOPE_BYTES, HEADER, MAX_REQUESTS_IN_FLIGHT, Frame

Message = dict[str, Any]
OnReply = Callable[[Message], object]

_ENDED = "This call has ended, so its ctx can no longer be used."


class Channel:
    """Read by the main thread until a skill's first `ctx` request, and by a listener thread from then on."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._input = self._socket.makefile("rb")
        self._jobs: SimpleQueue[Frame] = SimpleQueue()
        self.listener: threading.Thread | None = None
        self.link: ChannelLink | None = None

    def send(self, frame: Frame) -> None:
        self._socket.sendall(frame.pack())

    def receive(self) -> Frame:
        return self._jobs.get() if self.listener else self._read()

    def listen(self) -> None:
        if self.listener is None:
            self.listener = threading.Thread(target=self._route, name="skillyard-channel", daemon=True)
            self.listener.start()

    def close(self) -> None:
        self._input.close()
        self._socket.close()

    def _route(self) -> None:
        try:
            while True:
                frame = self._read()
                if "reply" not in frame.message:
                    self._jobs.put(frame)
                elif (link := self.link) and link.token == frame.token:
                    if "at" in frame.message:
                        link.attach(frame)
                    elif "bytes" in frame.message:
                        link.deliver(frame.message["reply"], {"value": frame.payload})
                    else:
                        link.deliver(frame.message["reply"], json.loads(frame.payload))
        finally:
            os._exit(1)

    def _read(self) -> Frame:
        header = self._input.read(HEADER.size)
        if len(header) < HEADER.size:
            os._exit(0)
        token, message, payload = HEADER.unpack(header)
        return Frame(token, json.loads(self._input.read(message)), self._input.read(payload))


class ChannelLink:
    """One attempt's `SupervisorLink`. It is closed at the end, so a leftover thread cannot use the next call's."""

    def __init__(
        self, channel: Channel, token: bytes, max_request_bytes: int, prefetched: Prefetched | None = None
    ) -> None:
        self.token = token
        self._channel, self._max_request_bytes = channel, max_request_bytes
        self._prefetched = prefetched
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._asked: dict[int, OnReply] = {}
        self._waiting: deque[tuple[Message, bytes, OnReply]] = deque()
        self._pieces = bytearray()
        self._attached: dict[int, list[tuple[list[Any], Any]]] = {}
        self._closed = self._progress_in_flight = self._used_in_flight = False
        self._unsent_progress: Message | None = None

    def ask(self, request: Message, on_reply: OnReply) -> None:
        if os.getpid() != self._pid:
            raise SkillyardError("ctx works in the skill's own process and its threads, not in a subprocess.")
        if "bytes" in request:  # A piece of a file goes as it is, and the rest of its request beside it.
            payload, beside = request.pop("bytes"), {"with_bytes": request}
        else:
            payload, beside = jsonvalues.dumps(request).encode(), {}
        if len(payload) > self._max_request_bytes:
            raise TooLarge(
                f"This ctx request is {len(payload):,} bytes; the limit is {self._max_request_bytes:,}. "
                "Split it into several."
            )
        with self._lock:
            if self._closed:
                raise SkillyardError(_ENDED)
            if prefetched := self._prefetched:
                keys, reply = prefetched.answer(request)
                if reply:
                    on_reply(reply)
                    if not self._used_in_flight:
                        self._report_used()
                    return
                beside["replay"] = {"keys": " ".join(keys), "used": prefetched.unreported}
                prefetched.unreported = []
            self._channel.listen()
            self._waiting.append((beside, payload, on_reply))
            self._send_waiting()

    def progress(self, request: Message) -> None:
        """Keeps one report in flight at most. The supervisor throttles reports by delaying its reply."""
        if os.getpid() == self._pid:
            with self._lock:
                self._unsent_progress = request
                if not self._progress_in_flight:
                    self._send_progress()

    def attach(self, frame: Frame) -> None:
        """Collects a piece of a large value. The pieces come before the reply that the value belongs in."""
        self._pieces += frame.payload
        if frame.message.get("last"):
            data, self._pieces = self._pieces, bytearray()
            values = self._attached.setdefault(frame.message["reply"], [])
            values.append((frame.message["at"], jsonvalues.parse_large(data)))

    def deliver(self, number: int, reply: Message) -> None:
        for path, value in self._attached.pop(number, ()):
            reduce(getitem, path[:-1], reply)[path[-1]] = value
        with self._lock:
            if on_reply := self._asked.pop(number, None):
                on_reply(reply)
                self._send_waiting()

    def close(self) -> Message | None:
        """Refuses open requests. Returns the last unsent progress, if it is small enough to go with the report."""
        with self._lock:
            self._closed = True
            for on_reply in [*self._asked.values(), *(on_reply for *_, on_reply in self._waiting)]:
                on_reply({"refused": _ENDED})
            self._asked.clear()
            self._prefetched = None
            self._waiting.clear()
            self._attached.clear()
            last = self._unsent_progress
            return last if last and len(jsonvalues.dumps(last)) < ENVELOPE_BYTES // 8 else None

    def _send_progress(self, _reply: Message | None = None) -> None:
        self._progress_in_flight = False
        if self._unsent_progress and not self._closed:
            request, self._unsent_progress = self._unsent_progress, None
            with suppress(TooLarge):
                self.ask(request, self._send_progress)
                self._progress_in_flight = True

    def _report_used(self, _reply: Message | None = None) -> None:
        """Used values are reported with the next request, unless another branch's may be waiting to hear of them."""
        self._used_in_flight = False
        if self._asked and self._prefetched and self._prefetched.unreported and not self._closed:
            self._used_in_flight = True
            self.ask({"op": "used"}, self._report_used)

    def _send_waiting(self) -> None:
        while self._waiting and len(self._asked) < MAX_REQUESTS_IN_FLIGHT:
            number = next(self._numbers)
            beside, payload, self._asked[number] = self._waiting.popleft()
            self._channel.send(Frame(self.token, {"request": number, **beside}, payload))
