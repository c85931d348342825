"""Two guards against a model that sends the same call again."""

from skillyard.calls.records import Call
from skillyard.errors import Code, Rejection
from skillyard.store.database import Queries

SAME_OUTCOMES = 3

# These say nothing about the call itself.
_CIRCUMSTANTIAL = [Code.REPEATED_CALL, Code.BUDGET_EXCEEDED, Code.OVERLOADED, Code.IDEMPOTENCY_CONFLICT]


async def refuse_loop(queries: Queries, call: Call) -> None:
    """Stop a root call whose last three twins in the request all ended alike."""
    sql = """
        SELECT count(*) AS calls, count(DISTINCT outcome) AS outcomes FROM (
            SELECT sha256(convert_to(coalesce(result, error_code), 'UTF8')) AS outcome FROM calls
            WHERE request_id = %(request_id)s AND arguments_digest = %(digest)s AND skill = %(skill)s
              AND parent_id IS NULL AND finished_at IS NOT NULL AND coalesce(error_code, '') <> ALL(%(ignored)s)
            ORDER BY finished_at DESC LIMIT %(same)s) latest"""
    parameters = {"request_id": call.request_id, "digest": call.arguments_digest, "skill": call.skill}
    [row] = await queries.fetch(sql, {**parameters, "ignored": _CIRCUMSTANTIAL, "same": SAME_OUTCOMES})
    if (row["calls"], row["outcomes"]) == (SAME_OUTCOMES, 1):
        raise Rejection(
            Code.REPEATED_CALL,
            f"{call.skill} gave the same outcome for these arguments {SAME_OUTCOMES} times. Do not send it again: "
            "use that outcome, change the arguments, or tell the user what is in the way.",
        )


async def refuse_unresolved(queries: Queries, call: Call) -> None:
    """Stop a call whose twin may already have taken effect."""
    sql = """
        SELECT id FROM calls
        WHERE status = 'outcome_unknown' AND arguments_digest = %(digest)s AND version_id = %(version_id)s
          AND caller = %(caller)s AND user_id IS NOT DISTINCT FROM %(user_id)s
          AND finished_at > now() - interval '1 day' LIMIT 1"""
    asker = {"caller": call.caller, "user_id": call.user_id}
    twin = await queries.fetch_one(
        sql, {**asker, "digest": call.arguments_digest, "version_id": call.version_id}
    )
    if twin:
        raise Rejection(
            Code.UNRESOLVED_OUTCOME,
            f"An earlier call of {call.skill} with these arguments may have taken effect. Do not try again: "
            "tell the user that a person must check it first.",
            call_id=str(twin["id"]),
        )
