"""The one way in. Every call, root or nested, is resolved, permitted, validated, charged and recorded here."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from cachetools import TTLCache
from psycopg.errors import UniqueViolation

from skillyard.calls import arguments, lookups, permissions, transitions, undos
from skillyard.calls.policies import approval, cache, repeats
from skillyard.calls.policies.backlog import Backlog, lane_of_child
from skillyard.calls.records import Call, Error, Status, new_id
from skillyard.calls.requests import Request
from skillyard.calls.secrets import Scrubber
from skillyard.calls.submissions import Submission
from skillyard.errors import Code, Rejection
from skillyard.jsonvalues import shorten, storable
from skillyard.keys import Key
from skillyard.registry.catalog import Resolved, SkillVersion
from skillyard.telemetry import traces
from skillyard.undo import Plan

if TYPE_CHECKING:
    from skillyard.calls.engine import Engine

_NO_SECRETS = Scrubber()
_BEFORE_THE_LOOP_GUARD = {Code.UNKNOWN_SKILL, Code.SKILL_DISABLED, Code.FORBIDDEN, Code.INVALID_ARGUMENTS}


@dataclass(frozen=True, slots=True)
class Parent:
    call: Call
    skill: SkillVersion
    secrets: Scrubber
    start_by: datetime | None  # set when something above waits in its runner and cannot be suspended
    open_children: int = 0


@dataclass(slots=True)
class _Case:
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


class _NotCharged(Exception):
    """Rolls back what was done beside an admission that did not go through."""


class Admission:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._backlog = Backlog(engine.database, engine.settings.max_backlog)
        self._rejections_this_minute: TTLCache[str, list[int]] = TTLCache(10_000, ttl=60)

    async def admit(
        self, key: Key, request: Request, submission: Submission, parent: Parent | None = None
    ) -> Call:
        """The call as recorded: queued, awaiting approval, answered from the cache or rejected.

        A submission that was admitted before gives the call that it made then, and costs nothing.
        """
        submission.read(self._engine.settings)
        case = _Case(key, request, submission, parent, await self._draft(key, request, submission, parent))
        try:
            try:
                return await self._accept(case)
            except Rejection as rejection:
                return await self._earlier(case) or await self._reject(case, rejection)
        except UniqueViolation:
            if earlier := await self._earlier(case):
                return earlier
            raise

    async def _accept(self, case: _Case) -> Call:
        call, express = case.call, self._engine.express
        resolved = await self._resolve(case)
        manifest = resolved.skill.manifest
        permissions.require_actions(call.skill, resolved.actions, case.key, case.request)
        if call.depth > case.request.max_depth:
            raise _too_deep(call.skill, call.depth, case.request)
        final = await arguments.attach(self._engine, call, case.submission, resolved.skill, case.inherited)

        if case.request.is_spent:  # the rest of a long batch is refused without a query
            raise await self._not_charged(case)
        if not case.parent and case.request.is_stored and not manifest.polling:
            await repeats.refuse_loop(express, call)
        if not resolved.read_only:
            await repeats.refuse_unresolved(express, call)
        if manifest.cache and resolved.read_only:
            call.cache_key = cache.key_for(call, resolved)
        if case.submission.undo:
            case.reservation = await self._reserve_undo(case, case.submission.undo)

        call.lane = manifest.execute.queue
        if case.parent:
            call.lane = lane_of_child(call.lane, case.parent.call, case.parent.open_children)
        if manifest.approval and approval.is_needed(manifest.approval, final):
            return await self._ask_a_person(case, manifest.approval.expires_seconds)
        if call.cache_key and manifest.cache and (result := await cache.fresh(express, call, manifest.cache)):
            case.call = replace(call, status=Status.SUCCEEDED, result=result, cached=True, secrets=None)
        elif not case.parent:
            call.lane = await self._backlog.place(call.caller, call.lane)
        return await self._charge_and_record(case)

    async def _resolve(self, case: _Case) -> Resolved:
        call, catalog = case.call, self._engine.catalog
        parent = case.parent.skill if case.parent else None
        try:
            if draft := case.submission.unpublished:
                resolved = await catalog.resolve_unpublished(draft, case.request.pin)
            else:
                resolved = await catalog.resolve(
                    call.skill, case.request.pin, version=case.submission.version, parent=parent
                )
        except Rejection as rejection:
            if rejection.code != Code.UNKNOWN_SKILL or parent or case.submission.version:
                raise
            nearest = await permissions.nearest_skills(catalog, call.skill, case.key, case.request)
            advice = (
                f"Did you mean {' or '.join(nearest)}?" if nearest else "Use only the tools you were given."
            )
            raise Rejection(rejection.code, f"{rejection} {advice}", suggestions=nearest) from None
        skill, manifest = resolved.skill, resolved.skill.manifest
        call.skill = skill.name
        call.version_id, call.version, call.effects = skill.id, skill.version, manifest.effects
        call.read_only, call.timeout_seconds = resolved.read_only, manifest.execute.timeout_seconds
        call.limited = bool(manifest.rate_limit or manifest.max_concurrency)
        return resolved

    async def _reserve_undo(self, case: _Case, plan: Plan) -> undos.Reservation:
        """A step is admitted only if its undo could be too."""
        assert case.parent
        call, request = case.call, case.request
        undo = await self._engine.catalog.resolve(plan["skill"], request.pin, parent=case.parent.skill)
        permissions.require_actions(plan["skill"], undo.actions, case.key, request)
        units, levels = undos.extent(undo)
        if (depth := call.depth + levels - 1) > request.max_depth:
            raise _too_deep(f"The undo of {call.skill}", depth, request)
        if not plan["from_result"]:
            submission = Submission(skill=plan["skill"], arguments=plan["arguments"])
            try:
                await arguments.attach(
                    self._engine,
                    replace(call),
                    submission.read(self._engine.settings),
                    undo.skill,
                    _NO_SECRETS,
                )
            except Rejection as rejection:
                raise Rejection(
                    rejection.code, f"Its undo, {plan['skill']}, would fail: {rejection}"
                ) from None
        # Any more is refused all the same, and might not fit the column.
        return undos.Reservation(undos.seal(plan, case.inherited), min(units, request.max_calls))

    async def _charge_and_record(self, case: _Case) -> Call:
        call, parent = case.call, case.parent_call
        if case.reservation or call.undoes:
            await self._record_together(case, call)
        elif not await transitions.admit(
            self._engine.express, call, case.request, parent, idempotency_key=case.submission.idempotency_key
        ):
            raise await self._not_charged(case)
        if call.has_ended:
            self._engine.announcer.ended(call)
        elif not parent:  # a parent's supervisor decides where its child runs
            self._engine.broker.publish(call)
        return call

    async def _ask_a_person(self, case: _Case, seconds: float) -> Call:
        call = replace(case.call, status=Status.AWAITING_APPROVAL, needs_approval=True, cache_key=None)
        await self._record_together(case, call, approval_seconds=seconds)
        return call

    async def _record_together(self, case: _Case, call: Call, approval_seconds: float | None = None) -> None:
        """Record the call with its approval, its undo or its draw on a reservation, or record nothing."""
        parent, plan, reservation = case.parent_call, case.submission.undo, case.reservation
        try:
            async with self._engine.database.transaction() as transaction:
                if parent and reservation:
                    await transitions.arm(transaction, parent)
                if parent and call.undoes:
                    await transitions.lock(transaction, [parent.id])  # before the request's row
                    await undos.draw(transaction, call)
                if not await transitions.admit(
                    transaction,
                    call,
                    case.request,
                    parent,
                    idempotency_key=case.submission.idempotency_key,
                    approval_seconds=approval_seconds,
                    reserve=reservation.units if reservation else 0,
                ):
                    raise _NotCharged
                if plan and reservation:
                    await undos.reserve(transaction, call, plan, reservation)
                if approval_seconds is not None:
                    await approval.ask(transaction, call)
        except _NotCharged:
            raise await self._not_charged(case) from None

    async def _not_charged(self, case: _Case) -> Rejection:
        request, reserved = case.request, 0
        if case.parent and not request.is_spent:
            now = await self._engine.requests.get(request.id)
            reserved = now.calls_reserved + (case.reservation.units if case.reservation else 0)
            if now.calls_used + reserved < request.max_calls:
                return Rejection(Code.CANCELLED, "The attempt that made this call is over.")
        counting = f", counting {reserved} kept for undos" if reserved else ""
        return Rejection(
            Code.BUDGET_EXCEEDED,
            f"This request has used all of its {request.max_calls} calls{counting}. "
            "Make no more: answer with what you have.",
            max_calls=request.max_calls,
        )

    async def _earlier(self, case: _Case) -> Call | None:
        """The call that this same submission made before, if any."""
        call, database = case.call, self._engine.database
        if case.parent:
            # Its parent knows the children of earlier attempts, and none was admitted since it was spent.
            return None if case.request.is_spent else await lookups.same_child(database, call)
        if case.submission.idempotency_key is None:
            return None
        earlier = await lookups.by_idempotency_key(database, call.caller, case.submission.idempotency_key)
        if earlier is None or earlier.fingerprint == call.fingerprint:
            return earlier
        message = (
            "This idempotency key was already used for a different call. Use a new key for each new call."
        )
        return await self._reject(
            case, Rejection(Code.IDEMPOTENCY_CONFLICT, message, call_id=str(earlier.id))
        )

    async def _reject(self, case: _Case, rejection: Rejection) -> Call:
        """A rejected call holds no idempotency key: nothing ran, so sending it again is judged anew."""
        call, request, engine = case.call, case.request, self._engine
        if rejection.code in _BEFORE_THE_LOOP_GUARD and request.is_stored and not case.parent:
            try:
                await repeats.refuse_loop(engine.database, call)
            except Rejection as repeated:
                rejection = repeated
        if call.arguments is None:
            call.arguments = arguments.of_rejected(
                case.submission, await self._may_hold_secrets(case), case.inherited
            )
        error = replace(Error.of(rejection), message=case.inherited.text(str(rejection)))
        error = replace(error, details=case.inherited.value(error.details))
        call = replace(call, status=Status.REJECTED, error=error, finished_at=call.created_at)
        call.result, call.secrets, call.cached = None, None, False
        limit = engine.settings.max_rejections_per_request
        parent = case.parent_call
        if not request.is_full and self._may_record_rejection(call):
            if await transitions.admit(engine.database, call, request, parent, max_rejections=limit):
                engine.announcer.ended(call)
            else:
                request.is_full = True
        if parent and rejection.code == Code.BUDGET_EXCEEDED and request.is_full and not request.is_spent:
            request.calls_used = (await engine.requests.get(request.id)).calls_used
        return call

    async def _may_hold_secrets(self, case: _Case) -> bool:
        catalog = self._engine.catalog
        if case.call.version_id:
            return (await catalog.version(case.call.version_id)).input.has_secrets
        meant = await permissions.likely_meant(catalog, case.call.skill, case.request)
        return any(skill.input.has_secrets for skill in meant)

    def _may_record_rejection(self, call: Call) -> bool:
        """A request bounds its own rejections. This bounds a loop that opens a new request each time."""
        count = self._rejections_this_minute.setdefault(call.caller, [0])
        count[0] += 1
        return call.depth > 1 or count[0] <= self._engine.settings.max_rejections_per_minute

    async def _draft(self, key: Key, request: Request, submission: Submission, parent: Parent | None) -> Call:
        engine, now = self._engine, datetime.now(UTC)
        if parent:
            traceparent = traces.under(parent.call.traceparent, parent.call.id)
            context = []
        else:
            own = engine.traces.begin(submission.traceparent)
            shared = await engine.requests.adopt_trace(request, own)
            traceparent = own if traces.trace_id_of(own) == traces.trace_id_of(shared) else shared
            context = [request.user_id, request.session_id, request.id if request.is_stored else None]
        return Call(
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


def _too_deep(what: str, depth: int, request: Request) -> Rejection:
    message = f"{what} would run at depth {depth}, and this request allows {request.max_depth}."
    return Rejection(Code.DEPTH_EXCEEDED, message, max_depth=request.max_depth)
