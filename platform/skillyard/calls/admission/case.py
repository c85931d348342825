"""What is known about a submission while it is being admitted."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from skillyard.auth.keys import Key
from skillyard.calls.requests import Request
from skillyard.calls.submissions import Submission
from skillyard.calls.undo import undos
from skillyard.common import traces
from skillyard.common.scrubbing import Scrubber
from skillyard.manifest.version import SkillVersion
from skillyard.sdk.jsonvalues import shorten, storable
from skillyard.store.records import Call, new_id

if TYPE_CHECKING:
    from skillyard.server.engine import Engine

_NO_SECRETS = Scrubber()


@dataclass(frozen=True, slots=True)
class Parent:
    call: Call
    skill: SkillVersion
    secrets: Scrubber
    start_by: datetime | None  # set when something above waits in its runner and cannot be suspended
    open_children: int = 0
    on_queueing: Callable[[Call], None] | None = None  # told just before a plain child is recorded


@dataclass(slots=True)
class Case:
    engine: "Engine"
    key: Key
    request: Request
    submission: Submission
    parent: Parent | None
    call: Call
    reservation: undos.Reservation | None = None

    @property
    def parent_call(self) -> Call | None:
        return self.parent.call if self.parent else None

    @property
    def inherited(self) -> Scrubber:
        return self.parent.secrets if self.parent else _NO_SECRETS


async def open_case(
    engine: "Engine", key: Key, request: Request, submission: Submission, parent: Parent | None
) -> Case:
    now = datetime.now(UTC)
    if parent:
        traceparent = traces.under(parent.call.traceparent, parent.call.id)
        context = []
    else:
        own = engine.traces.begin(submission.traceparent)
        shared = await engine.requests.adopt_trace(request, own)
        traceparent = own if traces.trace_id_of(own) == traces.trace_id_of(shared) else shared
        context = [request.user_id, request.session_id, request.id if request.is_stored else None]
    call = Call(
        id=new_id(),
        request_id=request.id,
        session_id=request.session_id,
        ancestors=[*parent.call.ancestors, parent.call.id] if parent else [],
        caller=key.caller,
        key_id=key.id,
        user_id=request.user_id,
        skill=shorten(storable(submission.skill), 128),
        traceparent=traceparent,
        fingerprint=(fingerprint := engine.digests.of([*submission.identity, *context])),
        arguments_digest=fingerprint,
        occurrence=submission.occurrence,
        step=submission.step,
        undoes=submission.undoes or (parent.call.undoes if parent else None),
        start_by=parent.start_by if parent else None,
        deadline=parent.call.deadline if parent else None,
        created_at=now,
        read_at=now,
    )
    return Case(engine, key, request, submission, parent, call)
