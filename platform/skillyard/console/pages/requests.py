"""A request as a waterfall of its calls, with one of them in full."""

import json
from typing import Any
from uuid import UUID

from fastapi import APIRouter, Response

from skillyard.common.traces import trace_id_of
from skillyard.console import json_display
from skillyard.console.context import PageContext, SignedIn, needs
from skillyard.console.waterfall import waterfall
from skillyard.errors import NotFound
from skillyard.protocols.http.routing import Services
from skillyard.sdk.statuses import Status
from skillyard.store import call_search, lookups
from skillyard.store.records import Call

MAX_CALLS = 300
MAX_ATTEMPTS = 10

router = APIRouter(prefix="/console", dependencies=[needs("call", "approve")])


@router.get("/requests/{request_id}")
async def show_request(
    request_id: UUID, page: SignedIn, engine: Services, call: UUID | None = None
) -> Response:
    request = await engine.requests.get(request_id, page.visible_caller)
    calls = await call_search.of_request(engine.database, request.id, MAX_CALLS, including=call)
    chosen = next((one for one in calls if one.id == call), None) if call else _default_call(calls)
    if call and not chosen:
        raise NotFound(f"This request has no call {call}.")
    trace_id, pattern = trace_id_of(chosen.traceparent) if chosen else None, page.settings.trace_url
    return await page.render(
        "request.html",
        request=request,
        waterfall=waterfall(calls),
        is_cut=len(calls) >= MAX_CALLS,
        is_open=not all(one.has_ended for one in calls),
        call=chosen,
        trace_id=trace_id,
        trace_url=trace_id and pattern and pattern.replace("{trace_id}", trace_id),
        **(await _details(page, chosen) if chosen else {}),
    )


def _default_call(calls: list[Call]) -> Call | None:
    """The deepest call that failed, since the failure began there, or else the first call."""
    wrong = [call for call in calls if call.status in (Status.FAILED, Status.OUTCOME_UNKNOWN)]
    return min(wrong or calls, key=lambda call: (-call.depth if wrong else call.depth, call.id), default=None)


async def _details(page: PageContext, call: Call) -> dict[str, Any]:
    database, key = page.database, page.key
    row = await call_search.preview(database, call.id, json_display.MAX_CHARACTERS + 1)
    values = {
        name: row[name] and json_display.of_text(row[name])
        for name in ("arguments", "result", "original_arguments")
    }
    attempts = await lookups.attempts(database, call.id) if key.has("publish") else []
    return values | {
        "decision": row if row["decision"] and key.has("approve") else None,
        "attempts": attempts[-MAX_ATTEMPTS:],
        "sees_skill": await page.sees_skill(call.skill),
        "progress": call.progress and json.loads(call.progress),
        "may_cancel": not call.has_ended and key.has("call") and (key.is_admin or call.caller == key.caller),
    }
