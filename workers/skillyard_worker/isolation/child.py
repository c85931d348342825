"""The worker's hold on one sandboxed process: its channel, its output, and its place with the watchdog."""

import asyncio
import json
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self

from skillyard.common import large
from skillyard.errors import Code
from skillyard.sdk.jsonvalues import storable
from skillyard_worker.isolation import interpreter
from skillyard_worker.isolation.jobs import LoadFailed
from skillyard_worker.isolation.output import Output
from skillyard_worker.isolation.watchdog.connection import Death, Watchdog
from skillyard_worker.isolation.wire import HEADER, LOADING, MAX_MESSAGE_BYTES, Frame

# A large payload is read while others wait for their turn, so its sender may not dawdle.
_PAYLOAD_SECONDS = 10


class Garbled(Exception):
    """The child sent something that the protocol does not allow."""


class Child:
    def __init__(
        self, watchdog: Watchdog, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, log_bytes: int
    ) -> None:
        self._watchdog, self._reader, self.writer = watchdog, reader, writer
        log, their_log = os.pipe()
        self.output = Output(log, log_bytes)
        self.far_ends = [their_log]
        self.ward = self.pid = 0
        self.death: asyncio.Future[Death] = asyncio.get_running_loop().create_future()

    @classmethod
    async def prepare(cls, watchdog: Watchdog, log_bytes: int) -> Self:
        """A channel and a log with no process yet; `far_ends` are the descriptors to give it."""
        ours, theirs = socket.socketpair()
        with theirs:
            child = cls(watchdog, *await asyncio.open_unix_connection(sock=ours), log_bytes)
            child.far_ends.append(theirs.detach())
        return child

    def spawn(self, module: str, extra: Sequence[int] = ()) -> None:
        descriptors = [*self.far_ends, *extra]
        self._enrol()
        command = interpreter.command(f"{__package__}.inside.{module}")
        self._watchdog.order("spawn", self.ward, command, len(descriptors), descriptors=descriptors)
        self.close_far_ends()

    def adopt(self, pid: int, template: "Child") -> None:
        """`pid` is only a claim, which the watchdog checks against the kernel."""
        self._enrol()
        self.pid = pid
        self._watchdog.order("adopt", self.ward, pid, template.ward)

    def close_far_ends(self) -> None:
        while self.far_ends:
            os.close(self.far_ends.pop())

    def limit(self, deadline: float | None, lease: float | None, memory: int | None) -> None:
        self._watchdog.order("limit", self.ward, deadline, lease, memory)

    def renew(self, lease: float) -> None:
        self._watchdog.order("renew", self.ward, lease)

    def kill(self, reason: str = "exited") -> None:
        if self.death.done():
            return
        if self.ward:
            self._watchdog.order("kill", self.ward, reason)
        else:
            self.death.set_result(Death(reason))
            self._close()

    async def end(self, reason: str = "exited") -> Death:
        """Kill its whole tree and wait for that. An earlier reason for its death stands."""
        self.kill(reason)
        return await asyncio.shield(self.death)

    def is_alive(self) -> bool:
        return not (self.death.done() or self._reader.at_eof() or self.writer.is_closing())

    def send(self, frame: Frame) -> None:
        if not self.writer.is_closing():
            self.writer.write(frame.pack())

    async def receive(
        self,
        token: bytes,
        max_payload_bytes: int,
        make_room: Callable[[dict[str, Any], int], Awaitable[None]] | None = None,
    ) -> Frame:
        """Raises `EOFError` or `Garbled`. Sizes are checked before anything is read.

        A large payload stays with its sender until `make_room(message, size)` has returned.
        """
        try:
            their_token, size, payload_size = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            if their_token != token or size > MAX_MESSAGE_BYTES or payload_size > max_payload_bytes:
                raise Garbled
            if not isinstance(message := json.loads(await self._reader.readexactly(size)), dict):
                raise Garbled
            if payload_size <= large.INLINE_BYTES or make_room is None:
                return Frame(token, message, await self._reader.readexactly(payload_size))
            await make_room(message, payload_size)
            async with asyncio.timeout(_PAYLOAD_SECONDS):
                return Frame(token, message, await self._reader.readexactly(payload_size))
        except (ValueError, RecursionError, TimeoutError):
            raise Garbled from None
        except OSError:
            raise EOFError from None

    async def loaded(self) -> dict[str, Any]:
        """Its next word while it starts up, or `LoadFailed`."""
        try:
            message = (await self.receive(LOADING, 0)).message
        except (EOFError, Garbled):
            raise self._load_failure(await self.end()) from None
        if isinstance(report := message.get("report"), dict):
            await self.end()
            code = Code.OUT_OF_MEMORY if report.get("kind") == "out_of_memory" else Code.EXCEPTION
            text, trace = (storable(str(report.get(name))) for name in ("message", "traceback"))
            raise LoadFailed(text, trace, self.output.take(), code)
        return message

    def _load_failure(self, death: Death) -> LoadFailed:
        code, cause = {
            "timeout": (Code.TIMEOUT, "took longer than the worker's SKILLYARD_LOAD_TIMEOUT_SECONDS"),
            "out_of_memory": (Code.OUT_OF_MEMORY, "took more memory than execute.memory_mb"),
        }.get(death.reason, (Code.CRASHED, f"failed: its process {death.describe()}"))
        return LoadFailed(f"Loading the skill {cause}.", None, self.output.take(), code)

    def _enrol(self) -> None:
        self.ward, self.death = self._watchdog.enrol()
        self.death.add_done_callback(lambda _: self._close())

    def _close(self) -> None:
        self.close_far_ends()
        self.output.close()
        # A report may still lie unread in the socket, so it is closed only after its reader has had a turn.
        if self._reader.at_eof() or not self.ward:
            self.writer.transport.abort()
        else:
            asyncio.get_running_loop().call_later(1, self.writer.transport.abort)
