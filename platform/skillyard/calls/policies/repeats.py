"""The loop guard, against a model that sends the same call again and again."""

from skillyard.calls.policies.windows import LOOP_SECONDS
from skillyard.calls.requests import Request
from skillyard.errors import Code, Rejection
from skillyard.store.database import Queries
from skillyard.store.records import Call

SAME_OUTCOMES = 3

# These say nothing about the call itself.
_CIRCUMSTANTIAL = [Code.REPEATED_CALL, Code.BUDGET_EXCEEDED, Code.OVERLOADED, Code.IDEMPOTENCY_CONFLICT]
_RECENT_REQUESTS = f"""ANY(ARRAY(
    SELECT request_id FROM recent_uses WHERE counter = %(window)s AND at > now() - interval '{LOOP_SECONDS} s'))"""


async def refuse_loop(queries: Queries, call: Call, request: Request) -> None:
    """Stop a root call whose last three twins, in the request or else in the last minutes, all ended alike."""
    if call.ancestors or not (request.is_stored or request.window):
        return
    requests = _RECENT_REQUESTS if request.window else "%(request_id)s"
    sql = f"""
        SELECT count(*) AS calls, count(DISTINCT outcome) AS outcomes FROM (
            SELECT sha256(convert_to(coalesce(result, error_code), 'UTF8')) AS outcome FROM calls
            WHERE request_id = {requests} AND arguments_digest = %(digest)s AND skill = %(skill)s
              AND parent_id IS NULL AND finished_at IS NOT NULL AND coalesce(error_code, '') <> ALL(%(ignored)s)
            ORDER BY finished_at DESC LIMIT %(same)s) latest"""
    parameters = {
        "request_id": request.id,
        "window": request.window,
        "digest": call.arguments_digest,
        "skill": call.skill,
    }
    [row] = await queries.fetch(sql, {**parameters, "ignored": _CIRCUMSTANTIAL, "same": SAME_OUTCOMES})
    if (row["calls"], row["outcomes"]) == (SAME_OUTCOMES, 1):
        raise Rejection(
            Code.REPEATED_CALL,
            f"{call.skill} gave the same outcome for these arguments {SAME_OUTCOMES} times. Do not send it again: "
            "use that outcome, change the arguments, or tell the user what is in the way.",
        )
