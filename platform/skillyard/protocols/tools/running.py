"""Runs the tools that a model called. A skill goes through admission; a built-in tool is answered here.

A batch is the calls of one reply. They share a request, are admitted in order, and run side by side.
"""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from uuid import UUID

from skillyard.auth.keys import Key
from skillyard.calls import allowances
from skillyard.calls.admission import Admission, Applicant
from skillyard.calls.requests import Request, Requests, Scope
from skillyard.calls.submissions import Digests, Submission
from skillyard.common import large
from skillyard.common.settings import Settings
from skillyard.common.traces import Traces, origin
from skillyard.errors import Code, Conflict, Rejection, SkillyardError, Unavailable
from skillyard.messaging.notifications import Follower, Notifications
from skillyard.protocols.tools.builtins import BUILTINS, Builtin, BuiltinHandlers
from skillyard.protocols.tools.listing import link_to_route
from skillyard.protocols.tools.records import ToolCall, ToolContext, ToolResult
from skillyard.protocols.tools.results import failure, result_of
from skillyard.registry.catalog import Catalog
from skillyard.sdk.jsonvalues import dumps
from skillyard.sdk.statuses import Status
from skillyard.store import resends, values
from skillyard.store.database import Database, Queries, Row
from skillyard.store.records import Call

# A call that went through admission, or the result of a tool that needed no call.
Started = Call | ToolResult

# Waiting for a call costs a query each second. Workers take calls in order, so the later ones can be watched later.
_MAX_WATCHED = 64
_MIN_WAIT_SECONDS = 0.01

_IN_DOUBT = (
    "The platform failed while starting this call, which may run. Do not send it again: tell the user."
)
_NOT_STARTED = "The platform is unavailable, so this call did not run. Try again later, or tell the user."


@dataclass(frozen=True, slots=True)
class Batch:
    calls: list[ToolCall]
    scope: Scope
    traceparent: str | None
    route_id: UUID | None
    idempotency_key: str | None  # covers all its calls
    fingerprint: bytes  # tells a resend from another batch with the same idempotency key


@dataclass(frozen=True)
class ToolRunner:
    settings: Settings
    database: Database
    pipeline: Queries
    catalog: Catalog
    digests: Digests
    requests: Requests
    traces: Traces
    admission: Admission
    notifications: Notifications
    builtins: BuiltinHandlers

    async def start(
        self,
        context: ToolContext,
        asked: ToolCall,
        idempotency_key: str | None,
        checked: Applicant | None = None,
    ) -> Started:
        """Does not wait for a skill to run."""
        if asked.problem:
            return ToolResult.refusal(Code.INVALID_ARGUMENTS, asked.problem)
        owner = large.owner_of(context.key.caller, context.request.tenant_id, context.request.user_id)
        async with large.turn(owner, _text_size(asked)):
            if builtin := BUILTINS.get(asked.name):
                try:
                    outcome = await self._run_builtin(context, builtin, asked)
                except Rejection as rejection:
                    return ToolResult.refusal(rejection.code, str(rejection))
                if not isinstance(outcome, ToolCall):
                    return outcome
                # It is taken as a skill: one built-in tool never runs another.
                asked = replace(outcome, id=asked.id)
            checked = checked or await self._check(context, asked)
            checked.submission.idempotency_key = idempotency_key
            call = await self.admission.record(checked)
            await link_to_route(self.database, context.key, asked.route_id or context.route_id, call.id)
        return values.without_large(call)

    async def finish(self, started: Started, wait: float, follower: Follower | None = None) -> ToolResult:
        """Waits at most `wait` seconds, and words the call's outcome or its status for the model."""
        if isinstance(started, ToolResult):
            return started
        call = await self.notifications.wait(started, wait, follower)
        return await result_of(call, self.settings, self.database, self.catalog)

    async def start_batch(self, key: Key, batch: Batch) -> tuple[Request, list[Started]]:
        """A batch that is sent again with its idempotency key gives the same request and the same calls."""
        request, row, first = await self._open_batch(key, batch)
        is_resend = row is not None and row["refusals"] is not None
        # By position. A resend must not run a call that the model was told had been refused.
        refusals: dict[str, Any] = json.loads(row["refusals"]) if row and is_resend else {}
        context = ToolContext(key, request, batch.traceparent, is_resend, batch.route_id)
        copies = await self._copies(batch.calls)
        started: list[Started] = []
        try:
            for position, one in enumerate(batch.calls):
                if position in copies:
                    outcome = started[copies[position]]
                elif refusal := refusals.get(str(position)):
                    outcome = ToolResult.of(refusal, is_error=True)
                else:
                    call_key = f"batch:{row['id']}:{position}" if row else None
                    outcome = await self.start(context, one, call_key, None if position else first)
                    if isinstance(outcome, Call) and outcome.status == Status.REJECTED:
                        outcome = failure(outcome)
                    if isinstance(outcome, ToolResult) and outcome.is_error:
                        refusals[str(position)] = outcome.value
                    await asyncio.sleep(0)  # A refusal may need no query, and other callers are waiting.
                started.append(outcome)
            # A call that was admitted is found again by its key, so only other outcomes need a record.
            if row and not is_resend and (refusals or any(one.name in BUILTINS for one in batch.calls)):
                await resends.keep_refusals(self.pipeline, row["id"], dumps(refusals))
        except Unavailable:
            if row:
                raise  # The caller can safely send the batch again, and then gets the true results.
            error = {"code": "unavailable", "message": _IN_DOUBT, "retryable": False}
            started.append(ToolResult.of({"status": Status.OUTCOME_UNKNOWN, "error": error}, is_error=True))
            not_started = ToolResult.refusal(Code.OVERLOADED, _NOT_STARTED)
            for position in range(len(started), len(batch.calls)):
                started.append(started[copies[position]] if position in copies else not_started)
        return request, started

    async def wait_for_all(
        self, started: list[Started], seconds: float, follower: Callable[[int], Follower | None]
    ) -> list[Started]:
        """Each call once it has ended, or as it stands after `seconds`."""
        until, watching = time.monotonic() + seconds, asyncio.Semaphore(_MAX_WATCHED)

        async def wait_for(position: int, one: Started) -> Started:
            if isinstance(one, ToolResult):
                return one
            async with watching:
                left = seconds and max(until - time.monotonic(), _MIN_WAIT_SECONDS)
                return await self.notifications.wait(one, left, follower(position))

        return await asyncio.gather(*(wait_for(position, one) for position, one in enumerate(started)))

    async def _check(self, context: ToolContext, asked: ToolCall) -> Applicant:
        submission = Submission(
            skill=asked.name,
            arguments=asked.arguments,
            traceparent=context.traceparent,
            span_attributes=origin(asked.id, context.span_attributes),
            expects_text=asked.expects_text,
        )
        return await self.admission.check(context.key, context.request, submission, None)

    async def _run_builtin(
        self, context: ToolContext, builtin: Builtin, asked: ToolCall
    ) -> Started | ToolCall:
        submission = Submission(skill=asked.name, arguments=asked.arguments).read(self.settings)
        request = context.request
        if builtin.allowance and (request.is_stored or request.window) and not context.is_resend:
            digest = self.digests.of(submission.identity)
            await allowances.spend(
                self.database, self.settings, request, asked.name, digest, builtin.allowance, builtin.repeats
            )
        return await builtin.run(self.builtins, context, builtin.check(submission))

    async def _open_batch(self, key: Key, batch: Batch) -> tuple[Request, Row | None, Applicant | None]:
        """The batch's request, its row if it has an idempotency key, and its first call if that has been checked."""
        if batch.idempotency_key is None:
            return await self._stored_request(key, batch), None, None
        request = await self._request_if_usable(key, batch) if batch.scope.request_id else None
        row = None if request else await resends.find_batch(self.pipeline, key.caller, batch.idempotency_key)
        first = None
        if row is None:
            request = request or await self._stored_request(key, batch)
            adding = asyncio.create_task(
                resends.add_batch(
                    self.pipeline, key.caller, batch.idempotency_key, batch.fingerprint, request.id
                )
            )
            try:
                first = await self._check_first(key, request, batch)
            finally:
                row = await adding
        if row["fingerprint"] != batch.fingerprint:
            raise Conflict("This idempotency key was already used for another batch. Use a new key for each.")
        if request is None or request.id != row["request_id"]:
            request = await self.requests.for_scope(key, replace(batch.scope, request_id=row["request_id"]))
            first = None
        return request, row, first

    async def _check_first(self, key: Key, request: Request, batch: Batch) -> Applicant | None:
        """A check stores nothing, so it can be made while the batch's row is being committed."""
        asked = batch.calls[0] if batch.calls else None
        if not asked or asked.problem or asked.name in BUILTINS or _text_size(asked) > large.INLINE_BYTES:
            return None
        for _ in range(2):  # In two turns of the loop, the row's statement is queued and sent.
            await asyncio.sleep(0)
        return await self._check(ToolContext(key, request, batch.traceparent), asked)

    async def _request_if_usable(self, key: Key, batch: Batch) -> Request | None:
        """Its error can wait: that the batch's key was erased or used before says more."""
        with suppress(SkillyardError):
            return await self.requests.for_scope(key, batch.scope)
        return None

    async def _stored_request(self, key: Key, batch: Batch) -> Request:
        if batch.scope.request_id:
            return await self.requests.for_scope(key, batch.scope)
        traceparent = self.traces.begin(batch.traceparent) if batch.traceparent else None
        return await self.requests.open(key, batch.scope, traceparent)

    async def _copies(self, asked: list[ToolCall]) -> dict[int, int]:
        """Maps the position of each entry that repeats an earlier one's id, name and arguments to that one's.

        A client that assembles a streamed reply can hold an entry twice, though the model asked for it once.
        """
        times = Counter(one.id for one in asked)
        firsts: dict[tuple[str, bytes], int] = {}
        copies = {}
        for position, one in enumerate(asked):
            if one.id and times[one.id] > 1 and not one.problem:
                submission = Submission(skill=one.name, arguments=one.arguments).read(self.settings)
                first = firsts.setdefault((one.id, self.digests.of(submission.identity)), position)
                if first != position:
                    copies[position] = first
                await asyncio.sleep(0)  # each entry's arguments may be large
        return copies


def _text_size(asked: ToolCall) -> int:
    return len(asked.arguments) if isinstance(asked.arguments, str) else 0
