"""Records a rejected call, within bounds, and without the secrets that its arguments may hold."""

from dataclasses import replace

from cachetools import TTLCache

from skillyard.calls import arguments, permissions
from skillyard.calls.admission.case import Case
from skillyard.calls.policies import repeats
from skillyard.errors import Code, Rejection
from skillyard.sdk.statuses import Status
from skillyard.store import transitions
from skillyard.store.records import Call, Error

_BEFORE_THE_LOOP_GUARD = {Code.UNKNOWN_SKILL, Code.SKILL_DISABLED, Code.FORBIDDEN, Code.INVALID_ARGUMENTS}


class Rejections:
    def __init__(self) -> None:
        self._this_minute: TTLCache[str, list[int]] = TTLCache(10_000, ttl=60)

    async def record(self, case: Case, rejection: Rejection) -> Call:
        """A rejected call holds no idempotency key: nothing ran, so sending it again is judged anew."""
        call, request, engine = case.call, case.request, case.engine
        if rejection.code in _BEFORE_THE_LOOP_GUARD:
            try:
                await repeats.refuse_loop(engine.database, call, request)
            except Rejection as repeated:
                rejection = repeated
        if call.arguments is None:
            call.arguments = arguments.of_rejected(
                case.submission, await _may_hold_secrets(case), case.inherited
            )
        error = replace(Error.of(rejection), message=case.inherited.text(str(rejection)))
        error = replace(error, details=case.inherited.value(error.details))
        call = replace(call, status=Status.REJECTED, error=error, finished_at=call.created_at)
        call.result, call.secrets, call.cached = None, None, False
        limit = engine.settings.max_rejections_per_request
        parent = case.parent_call
        if not request.is_full and self._has_room(case):
            if await transitions.admit(engine.database, call, request, parent, max_rejections=limit):
                engine.announcer.ended(call)
            else:
                request.is_full = True
        if parent and rejection.code == Code.BUDGET_EXCEEDED and request.is_full and not request.is_spent:
            request.calls_used = (await engine.requests.get(request.id)).calls_used
        return call

    def _has_room(self, case: Case) -> bool:
        """A request bounds its own rejections. This bounds a loop that opens a new request each time."""
        count = self._this_minute.setdefault(case.call.caller, [0])
        count[0] += 1
        return case.call.depth > 1 or count[0] <= case.engine.settings.max_rejections_per_minute


async def _may_hold_secrets(case: Case) -> bool:
    catalog = case.engine.catalog
    if case.call.version_id:
        return (await catalog.version(case.call.version_id)).input.has_secrets
    meant = await permissions.likely_meant(catalog, case.call.skill, case.request)
    return any(skill.input.has_secrets for skill in meant)
