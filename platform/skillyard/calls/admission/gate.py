"""The one way in. Every call, root or nested, is resolved, permitted, validated, charged and recorded here."""

from dataclasses import replace
from typing import TYPE_CHECKING

from psycopg.errors import UniqueViolation

from skillyard.auth.keys import Key
from skillyard.calls import arguments, permissions
from skillyard.calls.admission import charging, checks
from skillyard.calls.admission.case import Case, Parent, open_case
from skillyard.calls.admission.rejections import Rejections
from skillyard.calls.policies import approval, cache, repeats, twins, windows
from skillyard.calls.policies.backlog import Backlog, lane_of_child
from skillyard.calls.requests import Request
from skillyard.calls.submissions import Submission
from skillyard.errors import Code, Rejection
from skillyard.sdk.statuses import Status
from skillyard.store import lookups
from skillyard.store.records import Call

if TYPE_CHECKING:
    from skillyard.server.engine import Engine


class Admission:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._backlog = Backlog(engine.database, engine.settings.max_backlog)
        self._rejections = Rejections()

    async def admit(
        self, key: Key, request: Request, submission: Submission, parent: Parent | None = None
    ) -> Call:
        """The call as recorded: queued, awaiting approval, answered from the cache or rejected.

        A submission that was admitted before gives the call that it made then, and costs nothing.
        """
        submission.read(self._engine.settings)
        case = await open_case(self._engine, key, request, submission, parent)
        try:
            try:
                return await self._accept(case)
            except Rejection as rejection:
                return await self._earlier(case) or await self._rejections.record(case, rejection)
        except UniqueViolation:
            if earlier := await self._earlier(case):
                return earlier
            raise

    async def _accept(self, case: Case) -> Call:
        call, pipeline = case.call, self._engine.pipeline
        if case.request.window and not case.parent:  # first, so that a loop of bad calls counts too
            await windows.spend(self._engine.database, self._engine.settings, case.request)
        resolved = await checks.resolve(case)
        manifest = resolved.skill.manifest
        permissions.require_actions(call.skill, resolved.actions, case.key, case.request)
        checks.require_depth(call.skill, call.depth, case.request)
        final = await arguments.attach(self._engine, call, case.submission, resolved.skill, case.inherited)

        if case.request.is_spent:  # the rest of a long batch is refused without a query
            raise await charging.why_not_charged(case)
        if not manifest.polling:
            await repeats.refuse_loop(pipeline, call, case.request)
        call.resend_of = await twins.check(pipeline, call)
        if manifest.cache and resolved.read_only:
            call.cache_key = cache.key_for(call, resolved)
        if case.submission.undo:
            case.reservation = await checks.reserve_undo(case, case.submission.undo)

        call.lane = manifest.execute.queue
        if case.parent:
            call.lane = lane_of_child(call.lane, case.parent.call, case.parent.open_children)
        catalog, seconds = self._engine.catalog, self._engine.settings.condition_timeout_seconds
        if rule := await approval.needed(catalog, pipeline, call, resolved.skill, final, seconds):
            if not call.undoes:  # refusing an undo would leave its step standing
                await self._backlog.place_for_approval(call.caller)
            return await charging.record_for_approval(case, rule.expires_seconds)
        if call.cache_key and manifest.cache and (kept := await cache.fresh(pipeline, call, manifest.cache)):
            case.call = replace(call, status=Status.SUCCEEDED, result=kept.result, cached=True, secrets=None)
        elif not case.parent:
            call.lane = await self._backlog.place(call.caller, call.lane)
        return await charging.record(case)

    async def _earlier(self, case: Case) -> Call | None:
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
        return await self._rejections.record(
            case, Rejection(Code.IDEMPOTENCY_CONFLICT, message, call_id=str(earlier.id))
        )
