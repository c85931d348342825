"""Submitting calls, reading them, and deciding on them."""

from typing import Annotated, Any
from uuid import UUID

from fastapi import APIRouter, Query, Request, Response

from skillyard.auth.keys import Key
from skillyard.calls.submissions import Submission
from skillyard.protocols.http import bodies, events, replies
from skillyard.protocols.http.access import (
    Caller,
    Services,
    body_in_turn,
    documents,
    off_the_loop,
    parse_body,
    read_body,
)
from skillyard.protocols.http.bodies import Label, Wait
from skillyard.protocols.http.replies import CallReply
from skillyard.protocols.tools.offers import note_route
from skillyard.sdk.jsonvalues import Unparsed
from skillyard.sdk.statuses import Status
from skillyard.server.engine import Engine
from skillyard.store import lookups, values
from skillyard.store.records import Call

router = APIRouter(prefix="/v1/calls", tags=["calls"])


@router.post(
    "",
    response_model=CallReply,
    responses={202: {"model": CallReply, "description": "Accepted, and not yet ended."}},
    openapi_extra=documents(bodies.NewCall),
)
async def submit_call(http: Request, key: Caller, engine: Services) -> Response:
    """Runs a skill. A rejected call comes back as the same object, with a 4xx or 503."""
    key.require("call")
    call, wait = await _admit(http, key, engine)
    if events.are_wanted(http) and not call.has_ended:
        return events.of_call(engine, call, wait)
    return await replies.submitted_reply(engine, await engine.wait(call, wait))


async def _admit(http: Request, key: Key, engine: Engine) -> tuple[Call, float]:
    """The call, and how long to wait for it. Nothing large is kept for that wait."""
    async with body_in_turn(http, key, bodies.room_for_arguments(engine.settings)) as sent:
        body = parse_body(sent, bodies.NewCall)
        request = await engine.requests.for_scope(key, body.scope(body.request_id))
        submission = Submission(
            skill=body.skill,
            arguments=body.arguments,
            version=body.version,
            idempotency_key=body.idempotency_key,
            traceparent=http.headers.get("traceparent"),
        )
        call = await engine.admission.admit(key, request, submission)
    await note_route(engine, key, body.route_id, call.id)
    return values.without_large(call), body.wait


@router.get("", response_model=dict[str, list[CallReply]])
async def list_calls(
    key: Caller,
    engine: Services,
    skill: Label | None = None,
    status: Status | None = None,
    user_id: Label | None = None,
    session_id: UUID | None = None,
    request_id: UUID | None = None,
    before: Annotated[UUID | None, Query(description="The last id of the page before.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
) -> Response:
    """Newest first, without results."""
    key.require("call", "approve")
    filters = {"skill": skill, "status": status, "user_id": user_id, "session_id": session_id}
    filters |= {"request_id": request_id, "caller": None if lookups.sees_all(key) else key.caller}
    return await replies.calls_reply(engine, lookups.recent(engine.database, filters, limit, before))


@router.get("/{call_id}", response_model=CallReply)
async def get_call(call_id: UUID, http: Request, key: Caller, engine: Services, wait: Wait = 0) -> Response:
    key.require("call", "approve")
    call = await lookups.brief(engine.database, call_id, key)
    if events.are_wanted(http) and not call.has_ended:
        return events.of_call(engine, call, wait)
    return await replies.call_reply(engine, await engine.wait(call, wait))


@router.get("/{call_id}/attempts")
async def list_attempts(call_id: UUID, key: Caller, engine: Services) -> dict[str, list[dict[str, Any]]]:
    """Tracebacks and logs, which are for those who write and run skills."""
    key.require("publish", "admin")
    call = await lookups.brief(engine.database, call_id)
    return {"attempts": await lookups.attempts(engine.database, call.id)}


@router.post("/{call_id}/cancel", response_model=CallReply)
async def cancel_call(call_id: UUID, key: Caller, engine: Services) -> Response:
    await engine.decisions.cancel(key, call_id)
    return await replies.call_reply(engine, await lookups.brief(engine.database, call_id))


@router.post("/{call_id}/approve", response_model=CallReply, openapi_extra=documents(bodies.Approval))
async def approve_call(call_id: UUID, http: Request, key: Caller, engine: Services) -> Response:
    body = await read_body(http, bodies.Approval, max_bytes=bodies.room_for_arguments(engine.settings))
    await engine.decisions.approve(key, call_id, body.arguments)
    return await replies.call_reply(engine, await lookups.brief(engine.database, call_id))


@router.post("/{call_id}/deny", response_model=CallReply, openapi_extra=documents(bodies.Denial))
async def deny_call(call_id: UUID, http: Request, key: Caller, engine: Services) -> Response:
    await engine.decisions.deny(key, call_id, (await read_body(http, bodies.Denial)).reason)
    return await replies.call_reply(engine, await lookups.brief(engine.database, call_id))


@router.post("/{call_id}/resolve", response_model=CallReply, openapi_extra=documents(bodies.Resolution))
async def resolve_call(call_id: UUID, http: Request, key: Caller, engine: Services) -> Response:
    """Settles an unknown outcome, once a person has found out what happened."""
    key.require("approve")
    async with body_in_turn(http, key, bodies.room_for(engine.settings.max_result_bytes)) as sent:
        await engine.decisions.resolve(key, call_id, *await off_the_loop(_resolution, sent, key))
    return await replies.call_reply(engine, await lookups.brief(engine.database, call_id))


def _resolution(sent: bytes) -> tuple[bool, Unparsed | None]:
    body = parse_body(sent, bodies.Resolution)
    return body.happened, None if body.result is None else Unparsed.of(body.result)
