"""The bodies and replies of calls, which several groups of routes share."""

import json
from collections.abc import AsyncIterable, AsyncIterator
from datetime import datetime
from typing import Annotated, Any, Literal
from uuid import UUID

from pydantic import AwareDatetime, Field
from typing_extensions import TypedDict

from skillyard.calls.requests import Scope
from skillyard.common.traces import trace_id_of
from skillyard.errors import Code
from skillyard.manifest.fields import Amount
from skillyard.protocols.http.bodies import Body, Label, WaitSeconds
from skillyard.protocols.http.replies import JsonText, TimeText, from_attributes, json_array
from skillyard.sdk.statuses import Status
from skillyard.store import values
from skillyard.store.chunks import Chunk
from skillyard.store.database import Database
from skillyard.store.records import Call

CallbackUrl = Annotated[
    str, Field(min_length=1, max_length=2000, description="Is told when the call ends or needs someone.")
]


class OnBehalfOf(Body):
    tenant_id: Label | None = Field(
        None, description="The user's tenant. The same `user_id` in two tenants is two users."
    )
    user_id: Label | None = Field(None, description="The end user whom this is for.")
    context: dict[str, Any] | None = Field(
        None, description="Values for skills to read. The model never sees them."
    )


class RequestLimits(OnBehalfOf):
    session_id: UUID | None = Field(None, description="The session whose versions, user and actions apply.")
    max_calls: int | None = Field(
        None,
        strict=True,
        ge=1,
        le=100_000,
        description="The budget of the whole call tree: 25 unless given, or 100 in a request that a program "
        "opens.",
    )
    max_depth: int | None = Field(
        None,
        strict=True,
        ge=1,
        le=20,
        description="How deep the tree may go: 3 unless given. A root call has depth 1.",
    )
    max_cost: Amount | None = Field(None, description="What the whole tree may spend; no limit unless given.")
    deadline_seconds: float | None = Field(
        None,
        strict=True,
        gt=0,
        le=30 * 86_400,
        description="For each root call and all below it: 3600 unless given. Waiting for a person does not count.",
    )

    def scope(self, request_id: UUID | None, *, has_program: bool = False) -> Scope:
        limits = {name: getattr(self, name) for name in _LIMITS}
        return Scope(request_id=request_id, has_program=has_program, **limits)


_LIMITS = tuple(RequestLimits.model_fields)


class CallOptions(RequestLimits):
    request_id: UUID | None = Field(
        None,
        description="The request to run in. Without it, one is opened with the limits that are given here.",
    )
    idempotency_key: Label | None = Field(
        None,
        description="Sent again with the same key, it runs nothing and gives what the first one started.",
    )
    route_id: UUID | None = Field(None, description="The search that led to this, for the routing log.")
    wait: WaitSeconds = 30


class NewCall(CallOptions):
    skill: str = Field(description="The skill's name.")
    arguments: Any = Field(default_factory=dict, description="The skill's arguments, as an object.")
    callback_url: CallbackUrl | None = None
    version: Label | None = Field(None, description="A version other than the current one.")
    run_at: AwareDatetime | None = Field(
        None,
        description="It starts then. The time needs a zone, and is within 366 days; one in the past means now.",
    )


class ProgressReport(TypedDict):
    done: float
    total: float | None
    message: str | None


class CallProgress(ProgressReport):
    call_id: UUID
    skill: str


class ChunkReply(TypedDict):
    number: Annotated[int, Field(description="Its place in the output of the whole call tree, from 1.")]
    call_id: Annotated[UUID, Field(description="The call that emitted it.")]
    skill: str
    attempt: Annotated[int, Field(description="It rises when that call's code starts anew, as on a retry.")]
    created_at: datetime
    data: JsonText[Any]


class CallError(TypedDict):
    code: Code
    message: Annotated[str, Field(description="Written for the model: it says what to do next.")]
    retryable: bool
    details: dict[str, Any]


class WaitForChildren(TypedDict):
    kind: Literal["children"]


class _TimedWait(TypedDict):
    call_id: Annotated[UUID, Field(description="The call that waits: this one, or one below it.")]
    until: TimeText


class WaitForTime(_TimedWait):
    kind: Literal["time"]


class WaitForEvent(_TimedWait):
    kind: Literal["event"]
    name: str


class WaitForAnswer(_TimedWait):
    kind: Literal["answer"]
    question_id: UUID
    question: str
    schema: Annotated[dict[str, Any], Field(description="What the answer must fit.")]


class WaitForConnection(_TimedWait):
    kind: Literal["connection"]
    provider: str
    scopes: list[str]
    url: Annotated[str, Field(description="Where the user connects their account.")]


WaitingFor = WaitForChildren | WaitForTime | WaitForEvent | WaitForAnswer | WaitForConnection


class CallReply(TypedDict):
    id: UUID
    request_id: UUID
    session_id: UUID | None
    tenant_id: str | None
    user_id: str | None
    parent_id: UUID | None
    depth: int
    skill: str
    version: str | None
    step: Annotated[str | None, Field(description="The step of a workflow that made it.")]
    undoes: Annotated[UUID | None, Field(description="The call whose undo this is, or is a part of.")]
    resend_of: Annotated[
        UUID | None, Field(description="The earlier call whose idempotency key it runs under.")
    ]
    retry_of: Annotated[UUID | None, Field(description="The failed call that it runs again.")]
    retried_as: Annotated[UUID | None, Field(description="Its latest retry, if it is a root call.")]
    status: Annotated[
        Status,
        Field(
            description="Open: `queued`, `running`, `waiting` or `awaiting_approval`. Ended: `succeeded`, `failed`, "
            "`rejected` (its code never ran), `cancelled` or `outcome_unknown`."
        ),
    ]
    needs_approval: Annotated[bool, Field(description="It, or a call below it, awaits approval.")]
    attempts: int
    cost: Annotated[float, Field(description="What it was charged, without its children.")]
    stale: Annotated[
        bool, Field(description="The result is, or was made from, an old one served for a failure.")
    ]
    cached: Annotated[bool, Field(description="The result came from the skill's cache.")]
    repairs: Annotated[list[str], Field(description="What was converted in the arguments.")]
    trace_id: str
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    progress: Annotated[
        JsonText[ProgressReport | None],
        Field(description="Its latest `ctx.progress`: `done`, `total` and `message`."),
    ]
    waiting_for: Annotated[
        JsonText[WaitingFor | None],
        Field(
            description="Null unless it is `waiting`. Its `kind` is `children` (or undos), `time`, `event`, `answer` "
            "or `connection`, and may be that of a call below it."
        ),
    ]
    error: Annotated[
        JsonText[CallError | None],
        Field(
            description="Null, or `code`, `message`, `retryable` and `details`. The message is written for the model, "
            "and says what to do next."
        ),
    ]
    arguments: Annotated[
        JsonText[Any],
        Field(description="What runs: the arguments after defaults and conversions, with secrets masked."),
    ]
    result: JsonText[Any]


def call_reply(database: Database, call: Call, *, with_result: bool = True) -> CallReply:
    """Large arguments and results are read from the database only as the reply is sent."""

    async def arguments() -> AsyncIterator[bytes]:
        yield await values.arguments(database, call) or b"null"

    return from_attributes(
        CallReply,
        call,
        cost=float(call.cost),
        repairs=call.repairs or [],
        trace_id=trace_id_of(call.traceparent),
        progress=JsonText(call.progress or "null"),
        waiting_for=JsonText(call.waiting_for or "null"),
        error=JsonText(call.error.text() if call.error else "null"),
        arguments=JsonText(call.arguments or arguments()),
        result=JsonText((call.result or values.result(database, call)) if with_result else "null"),
    )


def call_replies(
    database: Database, calls: AsyncIterable[Call], *, with_results: bool
) -> JsonText[list[CallReply]]:
    return json_array(call_reply(database, call, with_result=with_results) async for call in calls)


def chunk_reply(chunk: Chunk) -> ChunkReply:
    return from_attributes(ChunkReply, chunk, data=JsonText(chunk.data))


def progress_of(call: Call) -> CallProgress:
    report: ProgressReport = json.loads(call.progress or "{}")
    return {"call_id": call.id, "skill": call.skill, **report}
