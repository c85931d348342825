"""Routes that submit calls, read them, and decide on them. A root call starts at `submit_call`."""

from datetime import datetime
from typing import Annotated, Any
from uuid import UUID

from fastapi import APIRouter, Query, Request
from pydantic import Field
from typing_extensions import TypedDict

from skillyard.auth.keys import Key
from skillyard.calls.submissions import Submission
from skillyard.common import large
from skillyard.common.traces import given_in
from skillyard.errors import Code, Forbidden
from skillyard.manifest.code import RUN_CODE
from skillyard.messaging.notifications import Follower
from skillyard.protocols.http.bodies import (
    Body,
    Label,
    WaitSeconds,
    body_limit,
    large_body,
    parse_body,
    parse_in_helper,
    read_body,
)
from skillyard.protocols.http.replies import (
    ErrorReply,
    Events,
    EventStream,
    JsonReply,
    JsonText,
    last_event_id,
    reply,
    wants_events,
)
from skillyard.protocols.http.routing import Caller, Services, TypedRoute, takes, visible_caller
from skillyard.protocols.http.shapes import (
    CallProgress,
    CallReply,
    ChunkReply,
    NewCall,
    call_replies,
    call_reply,
    chunk_reply,
    progress_of,
)
from skillyard.protocols.tools.listing import link_to_route
from skillyard.sdk.jsonvalues import Unparsed
from skillyard.sdk.statuses import Status
from skillyard.server.engine import Engine
from skillyard.store import lookups, values
from skillyard.store.database import Database
from skillyard.store.records import Call

router = APIRouter(prefix="/v1/calls", tags=["calls"], route_class=TypedRoute)

CallEvents = EventStream[CallProgress, ChunkReply, CallReply]
CallOrEvents = JsonReply[CallReply] | CallEvents

_STATUS_OF_REJECTION = {
    Code.UNKNOWN_SKILL: 404,
    Code.INVALID_ARGUMENTS: 422,
    Code.FORBIDDEN: 403,
    Code.UNDECLARED_CALL: 403,
    Code.APPROVAL_DENIED: 403,
    Code.APPROVAL_EXPIRED: 403,
    Code.BUDGET_EXCEEDED: 429,
    Code.QUOTA_EXCEEDED: 429,
    Code.RATE_LIMITED: 429,
    Code.CIRCUIT_OPEN: 503,
    Code.OVERLOADED: 503,
    Code.CONNECTION_REQUIRED: 403,
    Code.PROVIDER_UNAVAILABLE: 503,
}
OTHER_REPLIES: dict[int | str, dict[str, Any]] = {
    202: {"model": CallReply, "description": "Accepted, and not yet ended."},
    **{status: {"model": CallReply | ErrorReply} for status in ("4XX", 503)},
}


@router.post("", responses=OTHER_REPLIES, openapi_extra=takes(NewCall))
async def submit_call(http: Request, key: Caller, engine: Services) -> CallOrEvents:
    """Runs a skill, and answers 200 if the call has ended within `wait` or 202 if it has not.

    Waiting stops early when a person is needed. A rejected call comes back as the same object, with a 4xx or
    503.

    Role: `call`.
    """
    key.require("call")
    after = last_event_id(http)
    call, wait = await _admit(http, key, engine)
    if _is_streamed(http, call, after):
        return stream_call(engine, call, wait, after or 0)
    call = await engine.notifications.wait(call, wait)
    return await reply(call_reply(engine.database, call), *status_and_headers(call))


async def _admit(http: Request, key: Key, engine: Engine) -> tuple[Call, float]:
    """Gives the call and how long to wait for it. Returning frees the body, which may be large, before the wait."""
    async with large_body(http, key, body_limit(engine.settings.max_arguments_bytes)) as sent:
        text = None
        if len(sent) > large.INLINE_BYTES:
            sent, text = await parse_in_helper(large.split_off_arguments, sent, key)
        body = parse_body(sent, NewCall)
        scope = body.scope(body.request_id, has_program=body.skill == RUN_CODE)
        request = await engine.requests.for_scope(key, scope)
        submission = Submission(
            skill=body.skill,
            arguments=text or body.arguments,
            expects_text=text is not None,
            version=body.version,
            run_at=body.run_at,
            idempotency_key=body.idempotency_key,
            callback_url=body.callback_url,
            traceparent=given_in(http.headers),
        )
        call = await engine.admission.admit(key, request, submission)
    await link_to_route(engine.database, key, body.route_id, call.id)
    return values.without_large(call), body.wait


def status_and_headers(call: Call) -> tuple[int, dict[str, str] | None]:
    if call.status != Status.REJECTED or call.error is None:
        return 200 if call.has_ended else 202, None
    seconds = call.error.details.get("retry_after_seconds")
    return _STATUS_OF_REJECTION.get(call.error.code, 409), {"Retry-After": str(seconds)} if seconds else None


def _is_streamed(http: Request, call: Call, after: int | None) -> bool:
    """A call that has ended is streamed only to a reader that resumes, and may be owed chunks."""
    return wants_events(http) and (not call.has_ended or (after is not None and call.attempts > 0))


def stream_call(
    engine: Engine, call: Call, wait: float, after: int, *, through_people: bool = False
) -> CallEvents:
    async def work(events: Events[CallProgress, ChunkReply]) -> CallReply:
        follower = Follower(
            lambda now: events.progress(progress_of(now)),
            lambda chunk: events.output(chunk_reply(chunk), chunk.number),
            after,
            through_people,
        )
        return call_reply(engine.database, await engine.notifications.wait(call, wait, follower))

    return EventStream(work)


class CallList(TypedDict):
    calls: JsonText[list[CallReply]]


@router.get("")
async def list_calls(
    key: Caller,
    engine: Services,
    skill: Label | None = None,
    status: Status | None = None,
    tenant_id: Label | None = None,
    user_id: Label | None = None,
    session_id: UUID | None = None,
    request_id: UUID | None = None,
    before: Annotated[UUID | None, Query(description="The last id of the page before.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
) -> JsonReply[CallList]:
    """Lists calls, newest first and without their results.

    Role: `call` for the caller's own, or `approve` for all.
    """
    key.require("call", "approve")
    filters: dict[str, Any] = {"skill": skill, "status": status, "tenant_id": tenant_id, "user_id": user_id}
    filters |= {
        "session_id": session_id,
        "request_id": request_id,
        "caller": visible_caller(key),
    }
    calls = lookups.recent(engine.database, filters, limit, before)
    return await reply({"calls": call_replies(engine.database, calls, with_results=False)})


@router.get("/{call_id}")
async def get_call(
    call_id: UUID, http: Request, key: Caller, engine: Services, wait: WaitSeconds = 0
) -> CallOrEvents:
    """Gives a call as it is now, or after `wait`.

    Role: `call` for the caller's own, or `approve` for all.
    """
    key.require("call", "approve")
    call = await lookups.brief(engine.database, call_id, key)
    if _is_streamed(http, call, after := last_event_id(http)):
        return stream_call(engine, call, wait, after or 0)
    return await reply(call_reply(engine.database, await engine.notifications.wait(call, wait)))


class AttemptReply(TypedDict):
    number: int
    worker: str | None
    started_at: datetime | None
    finished_at: datetime | None
    error_code: Code | None
    traceback: str | None
    log: str


class AttemptList(TypedDict):
    attempts: list[AttemptReply]


@router.get("/{call_id}/attempts", response_model=AttemptList)
async def list_attempts(call_id: UUID, key: Caller, engine: Services) -> Any:
    """Gives the worker, log and traceback of each attempt at a call.

    Role: `publish`.
    """
    key.require("publish", "admin")
    call = await lookups.brief(engine.database, call_id)
    return {"attempts": await lookups.attempts(engine.database, call.id)}


class ApprovalBody(Body):
    arguments: dict[str, Any] | None = Field(None, description="Replaces the arguments whole.")


class DenialBody(Body):
    reason: str | None = Field(None, max_length=2000, description="Why not. It reaches the model.")


class ResolutionBody(Body):
    happened: bool = Field(strict=True, description="Whether the call's effect took place.")
    result: Any = Field(None, description="The call's result, if it did.")


class AnswerBody(Body):
    answer: Any = Field(description="It must fit the question's `schema`.")
    question_id: UUID | None = Field(
        None, description="With it, a late answer cannot reach a later question."
    )
    tenant_id: Label | None = Field(None, description="The tenant of the user who answers.")
    user_id: Label | None = Field(None, description="Who answers. Anyone but the call's own user is refused.")


@router.post("/{call_id}/answer", openapi_extra=takes(AnswerBody))
async def answer_call(call_id: UUID, http: Request, key: Caller, engine: Services) -> JsonReply[CallReply]:
    """Answers the question in the call's `waiting_for`.

    Role: `call`, as the call's own caller.
    """
    key.require("call")
    body, call = await read_body(http, AnswerBody), await lookups.brief(engine.database, call_id, key)
    who = body.tenant_id, body.user_id
    if call.caller != key.caller or (any(who) and who != (call.tenant_id, call.user_id)):
        raise Forbidden("Only a call's own caller and user may answer its question.")
    await engine.signals.answer(call, body.answer, str(body.question_id) if body.question_id else None)
    return await _current(engine.database, call_id)


@router.post("/{call_id}/cancel")
async def cancel_call(call_id: UUID, key: Caller, engine: Services) -> JsonReply[CallReply]:
    """Stops a call and all below it.

    Role: `call` for the caller's own, or `approve` for all.
    """
    await engine.decisions.cancel(key, call_id)
    return await _current(engine.database, call_id)


@router.post("/{call_id}/approve", openapi_extra=takes(ApprovalBody))
async def approve_call(call_id: UUID, http: Request, key: Caller, engine: Services) -> JsonReply[CallReply]:
    """Lets a call that awaits approval run. A second decision is a 409.

    Role: `approve`.
    """
    body = await read_body(http, ApprovalBody, max_bytes=body_limit(engine.settings.max_arguments_bytes))
    await engine.decisions.approve(key, call_id, body.arguments)
    return await _current(engine.database, call_id)


@router.post("/{call_id}/deny", openapi_extra=takes(DenialBody))
async def deny_call(call_id: UUID, http: Request, key: Caller, engine: Services) -> JsonReply[CallReply]:
    """Rejects a call that awaits approval, as `approval_denied`.

    Role: `approve`.
    """
    await engine.decisions.deny(key, call_id, (await read_body(http, DenialBody)).reason)
    return await _current(engine.database, call_id)


@router.post("/{call_id}/resolve", openapi_extra=takes(ResolutionBody))
async def resolve_call(call_id: UUID, http: Request, key: Caller, engine: Services) -> JsonReply[CallReply]:
    """Settles an unknown outcome, once a person has found out what happened.

    Role: `approve`.
    """
    key.require("approve")
    async with large_body(http, key, body_limit(engine.settings.max_result_bytes)) as sent:
        await engine.decisions.resolve(key, call_id, *await parse_in_helper(_resolution, sent, key))
    return await _current(engine.database, call_id)


def _resolution(sent: bytes) -> tuple[bool, Unparsed | None]:
    body = parse_body(sent, ResolutionBody)
    return body.happened, None if body.result is None else Unparsed.of(body.result)


async def _current(database: Database, call_id: UUID) -> JsonReply[CallReply]:
    return await reply(call_reply(database, await lookups.brief(database, call_id)))
