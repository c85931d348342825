"""The `ctx` requests of one attempt, each answered in a task of its own."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import structlog

from skillyard.common import large, offload
from skillyard.common.settings import Settings
from skillyard.errors import Invalid
from skillyard.sdk import jsonvalues
from skillyard_worker.isolation.child import Child, Garbled
from skillyard_worker.isolation.jobs import Answer
from skillyard_worker.isolation.outlines import outline
from skillyard_worker.isolation.templates import max_payload_bytes
from skillyard_worker.isolation.wire import ENVELOPE_LEVELS, MAX_REQUESTS_IN_FLIGHT, Frame

_PROGRESS_SECONDS = 0.2


class Requests:
    def __init__(self, child: Child, answer: Answer, settings: Settings, owner: str) -> None:
        self._child, self._answer, self._settings = child, answer, settings
        self._tasks: set[asyncio.Task[None]] = set()
        self._owner = owner
        self._streaming = (
            asyncio.Lock()
        )  # so that a runner that does not read has one piece waiting, not many
        self.muted = False

    async def take(self, frame: Frame) -> None:
        number = frame.message.get("request")
        # A runner keeps to the bound itself. The slack is for answered requests whose tasks are yet to end.
        if not isinstance(number, int) or len(self._tasks) >= 2 * MAX_REQUESTS_IN_FLIGHT:
            raise Garbled
        request = await self._read(frame.payload)
        if not self.muted:
            task = asyncio.create_task(self._serve(frame.token, number, request))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        self.muted = True
        if self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    async def last_progress(self, request: dict[str, Any]) -> None:
        """The value that throttling held back. It is not worth delaying or failing a finished call for."""
        with suppress(Exception):
            async with asyncio.timeout(1):
                await self._answer(await self._read(json.dumps({**request, "op": "progress"}).encode()))

    async def _read(self, payload: bytes) -> dict[str, Any]:
        limits = max_payload_bytes(self._settings), self._settings.max_nesting + ENVELOPE_LEVELS
        try:
            if len(payload) <= large.INLINE_BYTES:
                request = jsonvalues.decode(payload, "request", *limits)[0]
            else:
                request = await large.run(outline, payload, *limits, owner=self._owner, size=len(payload))
        except (Invalid, offload.Stopped):
            raise Garbled from None
        if not isinstance(request, dict):
            raise Garbled
        return request

    async def _serve(self, token: bytes, number: int, request: dict[str, Any]) -> None:
        try:
            answer = await self._answer(request)
            for path, pieces in answer.pop("attached", ()):
                await self._stream(token, {"reply": number, "at": path}, pieces)
            reply = json.dumps(answer).encode()
        except Exception:
            # Not a refusal: the skill might catch that and go on, though a child may have been started.
            structlog.get_logger().exception("ctx_request_failed")
            self._child.kill("unanswered")
            return
        if request.get("op") == "progress":
            await asyncio.sleep(_PROGRESS_SECONDS)
        await self._send(Frame(token, {"reply": number}, reply))

    async def _stream(self, token: bytes, message: dict[str, Any], pieces: AsyncIterator[bytes]) -> None:
        async with self._streaming:
            async for piece in pieces:
                await self._send(Frame(token, message, piece))
            await self._send(Frame(token, {**message, "last": True}))

    async def _send(self, frame: Frame) -> None:
        if not self.muted:
            self._child.send(frame)
            with suppress(OSError, RuntimeError):  # it has died, which the reader reports
                await self._child.writer.drain()
