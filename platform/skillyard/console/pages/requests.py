"""A request as a waterfall of its calls, with one of them in full."""

import json
from typing import Any
from uuid import UUID

from fastapi import APIRouter, Response

from skillyard.common.traces import trace_id_of
from skillyard.console import json_display, outside
from skillyard.console.visits import Visit, Visiting, needs
from skillyard.console.waterfall import waterfall
from skillyard.errors import NotFound
from skillyard.sdk.statuses import Status
from skillyard.store import call_search, lookups
from skillyard.store.records import Call

MOST_CALLS = 300
MOST_ATTEMPTS = 10

router = APIRouter(prefix="/console", dependencies=[needs("call", "approve")])


@router.get("/requests/{request_id}")
async def show_request(request_id: UUID, visit: Visiting, call: UUID | None = None) -> Response:
    engine = visit.engine
    request = await engine.requests.get(request_id, visit.visible_caller)
    calls = await call_search.of_request(engine.database, request.id, MOST_CALLS, including=call)
    chosen = next((one for one in calls if one.id == call), None) if call else _most_telling(calls)
    if call and not chosen:
        raise NotFound(f"This request has no call {call}.")
    trace_id = trace_id_of(chosen.traceparent) if chosen else None
    return await visit.page(
        "request.html",
        request=request,
        waterfall=waterfall(calls),
        is_cut=len(calls) >= MOST_CALLS,
        is_open=not all(one.has_ended for one in calls),
        call=chosen,
        trace_id=trace_id,
        trace_url=trace_id and outside.trace(engine.settings, trace_id),
        **(await _details(visit, chosen) if chosen else {}),
    )


def _most_telling(calls: list[Call]) -> Call | None:
    """Where a failure began or, with none, the first call."""
    wrong = [call for call in calls if call.status in (Status.FAILED, Status.OUTCOME_UNKNOWN)]
    return min(wrong or calls, key=lambda call: (-call.depth if wrong else call.depth, call.id), default=None)


async def _details(visit: Visit, call: Call) -> dict[str, Any]:
    database, key = visit.engine.database, visit.key
    row = await call_search.preview(database, call.id, json_display.MOST_CHARACTERS + 1)
    values = {
        name: row[name] and json_display.of_text(row[name])
        for name in ("arguments", "result", "original_arguments")
    }
    attempts = await lookups.attempts(database, call.id) if key.has("publish") else []
    return values | {
        "decision": row if row["decision"] and key.has("approve") else None,
        "attempts": attempts[-MOST_ATTEMPTS:],
        "sees_skill": await visit.sees_skill(call.skill),
        "progress": call.progress and json.loads(call.progress),
        "may_cancel": not call.has_ended and key.has("call") and (key.is_admin or call.caller == key.caller),
    }
