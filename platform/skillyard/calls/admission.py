"""The one way in. Every call, root or nested, is resolved, permitted, validated, charged and recorded here."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from typing import Any

from cachetools import TTLCache
from psycopg import Rollback
from psycopg.errors import UniqueViolation

from skillyard.auth.keys import Key
from skillyard.calls import arguments, permissions, programs, resumption
from skillyard.calls.policies.base import AdmissionContext, Policy
from skillyard.calls.policies.spending import over_budget
from skillyard.calls.requests import Request, Requests
from skillyard.calls.submissions import Digests, Submission
from skillyard.common import large, traces
from skillyard.common.encryption import Cipher, Sealed
from skillyard.common.scrubbing import Scrubber
from skillyard.common.settings import Settings
from skillyard.errors import Code, Rejection
from skillyard.manifest.code import RUN_CODE
from skillyard.manifest.version import SkillVersion
from skillyard.messaging import callbacks
from skillyard.messaging.broker import Broker
from skillyard.messaging.events import Events
from skillyard.registry.catalog import Catalog, Resolved
from skillyard.sdk.amounts import ZERO
from skillyard.sdk.jsonvalues import dumps, shorten, storable
from skillyard.sdk.statuses import Status
from skillyard.sdk.undo import Plan
from skillyard.store import erasures, lookups, transitions, undos
from skillyard.store.database import Database, Queries
from skillyard.store.records import Call, Error, new_id

_NO_SECRETS = Scrubber()


@dataclass(frozen=True, slots=True)
class Parent:
    call: Call
    skill: SkillVersion
    secrets: Scrubber
    start_by: datetime | None  # set when it or an ancestor cannot suspend, and so waits in its runner
    local_queues: Collection[str] = ()  # its own worker runs a child on one of these, so no message is sent

    @property
    def declares(self) -> SkillVersion | None:
        """The version whose `uses` say what it may call. A program may call just what its caller may."""
        return None if self.skill.name == RUN_CODE else self.skill


@dataclass(slots=True)
class Applicant:
    """Who asks for what, and how far it has come."""

    key: Key
    request: Request
    submission: Submission
    parent: Parent | None
    call: Call
    verdict: AdmissionContext | Rejection | None = None
    reserve: int = 0  # of the budget, for its undo
    in_program: Scrubber = _NO_SECRETS  # secret arguments that a program's text spells out

    @property
    def is_plain(self) -> bool:
        """Whether it has passed, and one pipelined statement will queue it."""
        has_passed = isinstance(self.verdict, AdmissionContext) and not self.verdict.writes
        return has_passed and self.call.status == Status.QUEUED and not self.call.undoes

    @property
    def secrets(self) -> Scrubber:
        return self.parent.secrets if self.parent else self.in_program


@dataclass
class Admission:
    settings: Settings
    database: Database
    pipeline: Queries
    digests: Digests
    cipher: Cipher
    catalog: Catalog
    requests: Requests
    tracer: traces.Traces
    broker: Broker
    events: Events
    policies: Sequence[Policy]
    listener: int
    _rejected_this_minute: TTLCache[str, list[int]] = field(default_factory=lambda: TTLCache(10_000, ttl=60))

    async def admit(
        self, key: Key, request: Request, submission: Submission, parent: Parent | None = None
    ) -> Call:
        """The call as recorded: queued, waiting, awaiting approval, answered from the cache or rejected.

        A submission that was admitted before gives the call that it made then, and costs nothing.
        """
        return await self.record(await self.check(key, request, submission, parent))

    async def check(
        self, key: Key, request: Request, submission: Submission, parent: Parent | None
    ) -> Applicant:
        """The first half of `admit`: the call is made and judged, and not yet on record."""
        asked = await self._apply(key, request, submission, parent)
        call = asked.call
        try:
            try:
                context = await self._check(call, asked)
            except Rejection as rejection:
                # It may be right by a publish that this process has not yet heard of.
                if not submission.unpublished and await self.requests.repin(request):
                    return await self.check(key, request, submission, parent)
                for policy in self.policies:
                    await policy.at_rejection(call, request, rejection)
                raise
            if request.is_spent:  # the rest of a long batch is refused without a query
                raise await self._why_not_charged(asked, 0)
            asked.verdict = context
            # The callback is written first, so that it hears of an approval that a policy asks for.
            if url := submission.callback_url:
                context.writes.append(
                    callbacks.prepare(self.settings, self.cipher, call.id, call.caller, url)
                )
            if submission.undo:
                asked.reserve = await self._reserve_undo(context, asked, submission.undo)
            if submission.retry_of:
                await resumption.resume(self.database, context, submission.retry_of, submission.retried_by)
            for policy in self.policies:
                await policy.at_admission(context)
        except Rejection as rejection:
            asked.verdict = rejection
        return asked

    async def record(self, asked: Applicant) -> Call:
        """The second half."""
        call = asked.call
        try:
            if isinstance(asked.verdict, Rejection):
                raise asked.verdict
            assert asked.verdict
            await self._record(asked.verdict, asked, asked.reserve)
        except (Rejection, UniqueViolation) as refusal:
            if earlier := await self._earlier(call, asked):
                return earlier
            if isinstance(refusal, UniqueViolation):
                raise
            for policy in self.policies:
                await policy.after_rejection(call, refusal)
            return await self._reject(call, asked, refusal)
        if call.has_ended:
            self.events.ended(call)
        elif call.status == Status.QUEUED and not call.picked:
            self.broker.enqueue(call)
        return call

    async def rehearse(self, key: Key, request: Request, submission: Submission) -> AdmissionContext:
        """Checks a root call that is to be made later, or raises `Rejection`. Nothing is charged or recorded."""
        asked = await self._apply(key, request, submission, None)
        return await self._check(asked.call, asked)

    def fingerprint(self, submission: Submission) -> bytes:
        """That of the child that `submission` would make."""
        return self.digests.of(submission.read(self.settings).identity)

    async def has_effects(self, skill: str, request: Request, parent: Parent) -> bool:
        try:
            return not (await self.catalog.resolve(skill, request.pin, parent=parent.declares)).read_only
        except Rejection:
            return False

    async def _apply(
        self, key: Key, request: Request, submission: Submission, parent: Parent | None
    ) -> Applicant:
        scope: list[Any] = []
        if parent:
            traceparent = traces.under(parent.call.traceparent, parent.call.id)
        else:
            request.asked_since += 1
            own = self.tracer.begin(submission.traceparent)
            # The statement that records the call stores the request's trace, and settles any race for it.
            shared = request.traceparent = request.traceparent or own
            traceparent = own if traces.trace_id_of(own) == traces.trace_id_of(shared) else shared
            scope = [request.user_id, request.session_id, request.id if request.is_stored else None]
            scope += [request.tenant_id] if request.tenant_id else []  # stored fingerprints must still match
        owner = large.owner_of(key.caller, request.tenant_id, request.user_id)
        submission, fingerprint = await submission.identify(self.settings, self.digests, scope, owner)
        now = datetime.now(UTC)
        call = Call(
            id=new_id(),
            request_id=request.id,
            session_id=request.session_id,
            ancestors=[*parent.call.ancestors, parent.call.id] if parent else [],
            caller=key.caller,
            key_id=key.id,
            tenant_id=request.tenant_id,
            user_id=request.user_id,
            context=request.context,
            skill=shorten(storable(submission.skill), 128),
            traceparent=traceparent,
            span_attributes=submission.span_attributes,
            fingerprint=fingerprint,
            arguments_digest=fingerprint,
            occurrence=submission.occurrence,
            step=submission.step,
            retry_of=submission.retry_of.id if submission.retry_of else None,
            undoes=submission.undoes or (parent.call.undoes if parent else None),
            start_by=parent.start_by if parent else None,
            deadline=parent.call.deadline if parent else None,
            listener=None if parent else self.listener,
            created_at=now,
            read_at=now,
        )
        return Applicant(key, request, submission, parent, call)

    async def _check(self, call: Call, asked: Applicant) -> AdmissionContext:
        """Which version the call gets, and whether it may have it, this deep and with these arguments."""
        request, parent = asked.request, asked.parent
        resolved = await self._resolve(call.skill, asked)
        if resolved.skill.manifest.cache:
            # A call that the cache answers has no claim, which is what catches a guard added a moment ago.
            await self.catalog.refresh()
            resolved = await self._resolve(call.skill, asked)
        skill, execute = resolved.skill, resolved.skill.manifest.execute
        call.skill, call.version_id, call.version = skill.name, skill.id, skill.version
        call.effects, call.read_only = skill.manifest.effects, resolved.read_only
        call.timeout_seconds = execute.timeout_seconds
        permissions.require_actions(call.skill, resolved.actions, asked.key, request)
        await self._require_depth(call.skill, call, 0, request)
        final = await arguments.attach(
            self.settings, self.digests, self.cipher, call, asked.submission, skill, asked.secrets
        )
        call.lane, call.picked = execute.queue, bool(parent and execute.queue in parent.local_queues)
        return AdmissionContext(call, asked.key, request, resolved, final, asked.submission.run_at)

    async def _resolve(self, name: str, asked: Applicant) -> Resolved:
        request, submission, parent = asked.request, asked.submission, asked.parent
        if submission.unpublished:
            return await self.catalog.resolve_unpublished(submission.unpublished, request.pin)
        if name == RUN_CODE and not (parent or submission.version):
            await self.requests.repin(request)  # Its own calls could not be checked again.
            resolved, asked.in_program = await programs.resolve(
                self.catalog, submission.parsed(), request.pin, asked.call.owner
            )
            return resolved
        try:
            above = parent.declares if parent else None
            return await self.catalog.resolve(name, request.pin, version=submission.version, parent=above)
        except Rejection as rejection:
            if rejection.code != Code.UNKNOWN_SKILL or parent or submission.version:
                raise
            near = await permissions.nearest_skills(self.catalog, name, asked.key, request)
            advice = f"Did you mean {' or '.join(near)}?" if near else "Use only the tools you were given."
            raise Rejection(rejection.code, f"{rejection} {advice}", suggestions=near) from None

    async def _require_depth(self, what: str, call: Call, below: int, request: Request) -> None:
        """A program stands for the model, so it is not a level. Only a call that is too deep looks for one."""
        if (depth := call.depth + below) > request.max_depth and call.ancestors:
            depth -= (await lookups.brief(self.database, call.root_id)).skill == RUN_CODE
        if depth > request.max_depth:
            message = f"{what} would run at depth {depth}, and this request allows {request.max_depth}."
            raise Rejection(Code.DEPTH_EXCEEDED, message, max_depth=request.max_depth)

    async def _reserve_undo(self, context: AdmissionContext, asked: Applicant, plan: Plan) -> int:
        """A step is admitted only if its undo could be too. Gives the part of the budget to keep back for it."""
        assert asked.parent
        call, request, name = context.call, context.request, plan["skill"]
        undo = await self.catalog.resolve(name, request.pin, parent=asked.parent.skill)
        permissions.require_actions(name, undo.actions, asked.key, request)
        units, levels = _extent(undo)
        await self._require_depth(f"The undo of {call.skill}", call, levels - 1, request)
        if not plan["from_result"]:
            trial = Submission(skill=name, arguments=plan["arguments"]).read(self.settings)
            try:
                await arguments.attach(
                    self.settings, self.digests, self.cipher, replace(call), trial, undo.skill, _NO_SECRETS
                )
            except Rejection as rejection:
                raise Rejection(rejection.code, f"Its undo, {name}, would fail: {rejection}") from None
        units = min(units, request.max_calls)  # more is refused all the same, and might overflow
        sealed = self.cipher.encrypt(Sealed(dumps(plan), asked.secrets.values).text())
        context.writes.append(lambda transaction: undos.reserve(transaction, call, name, sealed, units))
        return units

    async def _record(self, context: AdmissionContext, asked: Applicant, reserve: int) -> None:
        """Charges the request and records the call with all that belongs to it, or does none of that."""
        call, above = context.call, asked.parent.call if asked.parent else None
        extras = asked.submission.idempotency_key, context.approval_seconds, reserve
        if not (context.writes or call.undoes):
            is_charged = await transitions.admit(self.pipeline, call, asked.request.columns, above, *extras)
        else:
            async with self.database.transaction() as transaction:
                if above and reserve:
                    await transitions.arm(transaction, above)
                if above and call.undoes:
                    await transitions.lock(transaction, [above.id])  # before the request's row
                    await undos.draw(transaction, call)
                is_charged = await transitions.admit(transaction, call, asked.request.columns, above, *extras)
                if not is_charged:
                    raise Rollback
                for write in context.writes:
                    await write(transaction)
        if not is_charged:
            raise await self._why_not_charged(asked, reserve)

    async def _why_not_charged(self, asked: Applicant, reserve: int) -> Rejection:
        request, reserved = asked.request, 0
        if not request.is_spent:
            now = await self.requests.get(request.id)
            if now.cancelled_by and not asked.parent:
                message = f"This request was cancelled by {now.cancelled_by}. Make no more calls, and tell the user."
                return Rejection(Code.CANCELLED, message)
            if now.max_cost is not None and now.cost_used > now.max_cost:
                return over_budget(now.max_cost, now.cost_used)
            reserved = now.calls_reserved + reserve
            if now.calls_used + reserved < request.max_calls:
                if not asked.parent:  # it was full a moment ago, and a refund has come since
                    return Rejection(
                        Code.BUDGET_EXCEEDED, "This request was over its budget.", retryable=True
                    )
                return Rejection(Code.CANCELLED, "The attempt that made this call is over.")
        counting = f", counting {reserved} kept for undos" if reserved else ""
        return Rejection(
            Code.BUDGET_EXCEEDED,
            f"This request has used all of its {request.max_calls} calls{counting}. "
            "Make no more: answer with what you have.",
            max_calls=request.max_calls,
        )

    async def _earlier(self, call: Call, asked: Applicant) -> Call | None:
        """The call that this same submission made before, if any."""
        if asked.parent:
            # A parent knows its earlier attempts' children, and a spent request can have had no new one.
            return None if asked.request.is_spent else await lookups.same_child(self.database, call)
        if (key := asked.submission.idempotency_key) is None:
            return None
        earlier = await lookups.by_idempotency_key(self.database, call.caller, key)
        if earlier is None and await erasures.was_erased(self.database, call.caller, key):
            # It is not recorded, which would put the user's data back.
            error = Error(Code.IDEMPOTENCY_CONFLICT, erasures.KEY_WAS_ERASED)
            return replace(
                call, status=Status.REJECTED, error=error, finished_at=call.created_at, secrets=None
            )
        if earlier is None or earlier.fingerprint == call.fingerprint:
            return earlier
        message = (
            "This idempotency key was already used for a different call. Use a new key for each new call."
        )
        conflict = Rejection(Code.IDEMPOTENCY_CONFLICT, message, call_id=str(earlier.id))
        return await self._reject(call, asked, conflict)

    async def _reject(self, call: Call, asked: Applicant, rejection: Rejection) -> Call:
        """Records the rejection, within bounds. It holds no idempotency key, so a resend is judged anew."""
        request, parent, secrets = asked.request, asked.parent, asked.secrets
        if call.arguments is None:
            must_mask = await self._may_hold_secrets(call, request)
            call.arguments = arguments.of_rejected(asked.submission, must_mask, secrets)
        message, details = secrets.text(str(rejection)), secrets.value(rejection.details)
        error = Error(rejection.code, message, rejection.retryable, details)
        call = replace(call, status=Status.REJECTED, error=error, finished_at=call.created_at, cost=ZERO)
        call.result, call.secrets, call.cached, call.needs_approval = None, None, False, False
        call.waiting_for = None
        if not request.is_full and self._may_record_rejection(call):
            most, above = self.settings.max_rejections_per_request, parent.call if parent else None
            if await transitions.admit(self.database, call, request.columns, above, max_rejections=most):
                self.events.ended(call)
            else:
                request.is_full = True
        if parent and rejection.code == Code.BUDGET_EXCEEDED and request.is_full and not request.is_spent:
            request.calls_used = (await self.requests.get(request.id)).calls_used
        return call

    def _may_record_rejection(self, call: Call) -> bool:
        """A request bounds its own rejections. This bounds a loop that opens a new request each time."""
        count = self._rejected_this_minute.setdefault(call.caller, [0])
        count[0] += 1
        return call.depth > 1 or count[0] <= self.settings.max_rejections_per_minute

    async def _may_hold_secrets(self, call: Call, request: Request) -> bool:
        if call.skill == RUN_CODE:
            return True
        if call.version_id:
            return (await self.catalog.version(call.version_id)).input.has_secrets
        return any(
            one.input.has_secrets for one in await permissions.likely_meant(self.catalog, call.skill, request)
        )


def _extent(resolved: Resolved) -> tuple[int, int]:
    """The calls and the levels that a skill takes if each of its steps or `uses`, and theirs, runs once."""
    by_name = {skill.name: skill for skill in resolved.reach}

    @cache
    def below(skill: SkillVersion) -> tuple[int, int]:
        names = (use.partition("@")[0] for use in skill.manifest.execute.derived_uses or skill.manifest.uses)
        children = [below(by_name[name]) for name in names if name in by_name]
        children += [(1, 1)] * len(skill.manifest.execute.parts)
        return 1 + sum(calls for calls, _ in children), 1 + max((deep for _, deep in children), default=0)

    return below(resolved.skill)
