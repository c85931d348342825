"""Calls, requests and sessions as JSON. Arguments and results are passed on as stored, and large ones streamed."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from datetime import datetime
from typing import Any
from uuid import UUID

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from skillyard.calls.requests import Request
from skillyard.common.traces import trace_id_of
from skillyard.errors import Code
from skillyard.sdk.jsonvalues import dumps
from skillyard.sdk.statuses import Status
from skillyard.server.engine import Engine
from skillyard.store import values
from skillyard.store.records import Call

_CHUNK_BYTES = 256 * 1024
_STATUS_OF_REJECTION = {
    Code.UNKNOWN_SKILL: 404,
    Code.INVALID_ARGUMENTS: 422,
    Code.FORBIDDEN: 403,
    Code.UNDECLARED_CALL: 403,
    Code.APPROVAL_DENIED: 403,
    Code.APPROVAL_EXPIRED: 403,
    Code.BUDGET_EXCEEDED: 429,
    Code.RATE_LIMITED: 429,
    Code.CIRCUIT_OPEN: 503,
    Code.OVERLOADED: 503,
}


class CallError(BaseModel):
    code: Code
    message: str = Field(description="Written for the model: it says what to do next.")
    retryable: bool
    details: dict[str, Any]


class CallReply(BaseModel):
    """Describes what `call_json` writes."""

    id: UUID
    request_id: UUID
    session_id: UUID | None
    user_id: str | None
    parent_id: UUID | None
    depth: int
    skill: str
    version: str | None
    step: str | None = Field(description="The step of a workflow that made it.")
    undoes: UUID | None = Field(description="The call whose undo this is, or is a part of.")
    resend_of: UUID | None = Field(description="The earlier call whose idempotency key it runs under.")
    status: Status
    needs_approval: bool = Field(description="It, or a call below it, waits for a person.")
    attempts: int
    stale: bool = Field(description="The result is, or was made from, an old one served for a failure.")
    cached: bool
    repairs: list[str] = Field(description="What was converted in the arguments.")
    trace_id: str
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    progress: dict[str, Any] | None
    error: CallError | None
    arguments: Any
    result: Any


async def call_json(engine: Engine, call: Call, *, with_result: bool = True) -> AsyncIterator[bytes]:
    head = {
        "id": str(call.id),
        "request_id": str(call.request_id),
        "session_id": _text(call.session_id),
        "user_id": call.user_id,
        "parent_id": _text(call.parent_id),
        "depth": call.depth,
        "skill": call.skill,
        "version": call.version,
        "step": call.step,
        "undoes": _text(call.undoes),
        "resend_of": _text(call.resend_of),
        "status": call.status,
        "needs_approval": call.needs_approval,
        "attempts": call.attempts,
        "stale": call.stale,
        "cached": call.cached,
        "repairs": call.repairs or [],
        "trace_id": trace_id_of(call.traceparent),
        "created_at": _moment(call.created_at),
        "started_at": _moment(call.started_at),
        "finished_at": _moment(call.finished_at),
    }
    error = call.error.text() if call.error else "null"
    yield f'{dumps(head)[:-1]},"progress":{call.progress or "null"},"error":{error},"arguments":'.encode()
    yield await values.arguments(engine.database, call) or b"null"
    yield b',"result":'
    if with_result:
        async for piece in values.result(engine.database, call):
            yield piece
    yield b"}" if with_result else b"null}"


async def call_reply(engine: Engine, call: Call) -> Response:
    return await reply(call_json(engine, call))


async def submitted_reply(engine: Engine, call: Call) -> Response:
    if call.status != Status.REJECTED or call.error is None:
        return await reply(call_json(engine, call), 200 if call.has_ended else 202)
    response = await reply(call_json(engine, call), _STATUS_OF_REJECTION.get(call.error.code, 409))
    if seconds := call.error.details.get("retry_after_seconds"):
        response.headers["Retry-After"] = str(seconds)
    return response


async def calls_reply(engine: Engine, calls: AsyncIterable[Call]) -> Response:
    return await reply(_with_calls(engine, "{", calls, with_results=False))


async def request_reply(
    engine: Engine, request: Request, calls: AsyncIterable[Call] | None = None
) -> Response:
    head = {
        "id": str(request.id),
        "session_id": _text(request.session_id),
        "user_id": request.user_id,
        "max_calls": request.max_calls,
        "max_depth": request.max_depth,
        "deadline_seconds": request.deadline_seconds,
        "calls_used": request.calls_used,
        "calls_reserved": request.calls_reserved,
        "trace_id": request.traceparent and trace_id_of(request.traceparent),
        "created_at": _moment(request.created_at),
    }
    return await reply(_with_calls(engine, f"{dumps(head)[:-1]},", calls, with_results=True))


async def reply(pieces: AsyncIterator[bytes], status: int = 200) -> Response:
    """A short reply is sent whole. A long one is read from `pieces` only as fast as its client takes it."""
    chunks = in_chunks(pieces)
    if len(first := await anext(chunks, b"")) < _CHUNK_BYTES:
        await anext(chunks, None)  # lets it finish
        return Response(first, status, media_type="application/json")
    return StreamingResponse(_after(first, chunks), status, media_type="application/json")


async def in_chunks(pieces: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Joins small pieces. Only the last chunk is short."""
    held: list[bytes] = []
    size = 0
    async for piece in pieces:
        held.append(piece)
        if (size := size + len(piece)) >= _CHUNK_BYTES:
            chunk, held, size = b"".join(held), [], 0
            yield chunk
            await asyncio.sleep(0)  # Pieces may all be at hand, and other callers are waiting.
    if held:
        yield b"".join(held)


async def _after(first: bytes, rest: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    yield first
    del first
    async for chunk in rest:
        yield chunk


async def _with_calls(
    engine: Engine, opening: str, calls: AsyncIterable[Call] | None, *, with_results: bool
) -> AsyncIterator[bytes]:
    yield f'{opening}"calls":['.encode()
    if calls is not None:
        separator = b""
        async for call in calls:
            yield separator
            async for piece in call_json(engine, call, with_result=with_results):
                yield piece
            separator = b","
    yield b"]}"


def _text(value: UUID | None) -> str | None:
    return str(value) if value else None


def _moment(value: datetime | None) -> str | None:
    return value.isoformat(timespec="microseconds") if value else None
