"""Calls, requests and sessions as JSON. Arguments and results are passed on as stored, never parsed."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any
from uuid import UUID

from fastapi import Response
from pydantic import BaseModel, Field

from skillyard.calls.records import Call
from skillyard.calls.requests import Request
from skillyard.errors import Code
from skillyard.jsonvalues import dumps
from skillyard.statuses import Status
from skillyard.telemetry.traces import trace_id_of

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


def call_json(call: Call) -> str:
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
    error = call.error.text() if call.error else None
    return _with_json(head, progress=call.progress, error=error, arguments=call.arguments, result=call.result)


def call_reply(call: Call) -> Response:
    return _reply(call_json(call))


def submitted_reply(call: Call) -> Response:
    if call.status != Status.REJECTED or call.error is None:
        return _reply(call_json(call), 200 if call.has_ended else 202)
    response = _reply(call_json(call), _STATUS_OF_REJECTION.get(call.error.code, 409))
    if seconds := call.error.details.get("retry_after_seconds"):
        response.headers["Retry-After"] = str(seconds)
    return response


def calls_reply(calls: Iterable[Call]) -> Response:
    return _reply(_with_json({}, calls=_list_json(calls)))


def request_reply(request: Request, calls: Iterable[Call]) -> Response:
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
    return _reply(_with_json(head, calls=_list_json(calls)))


def _list_json(calls: Iterable[Call]) -> str:
    return f"[{','.join(map(call_json, calls))}]"


def _with_json(head: dict[str, Any], **texts: str | None) -> str:
    members = [dumps(head)[1:-1]] if head else []
    members += (f'"{name}":{text or "null"}' for name, text in texts.items())
    return "{" + ",".join(members) + "}"


def _reply(text: str, status: int = 200) -> Response:
    return Response(text, status, media_type="application/json")


def _text(value: UUID | None) -> str | None:
    return str(value) if value else None


def _moment(value: datetime | None) -> str | None:
    return value.isoformat(timespec="microseconds") if value else None
