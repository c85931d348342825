"""A call whose twin has an unknown outcome runs under that twin's idempotency key, or does not run.

Twins have the same skill (in any version), arguments, caller and user.
"""

from uuid import UUID

from skillyard.errors import Code, Rejection
from skillyard.store import lookups
from skillyard.store.database import Queries
from skillyard.store.records import Call, Error

# The twins `t` of a call `c`. Arguments match as they were sent or as they ran, since a new
# version's defaults or an approver's edit may come between the two.
_UNKNOWN_TWINS = """
    t.status = 'outcome_unknown' AND t.finished_at > now() - interval '1 day'
    AND (t.arguments_digest IN (c.arguments_digest, c.sent_digest)
         OR t.sent_digest IN (c.arguments_digest, c.sent_digest))
    AND t.skill = c.skill AND t.caller = c.caller AND t.user_id IS NOT DISTINCT FROM c.user_id"""

APPLIES = f"""
    NOT c.read_only AND (c.claims = 0 OR c.effects = 'once')
    AND EXISTS (SELECT FROM calls t WHERE {_UNKNOWN_TWINS})"""
"""SQL: whether the claim of `c` needs `check`."""

_FIND = f"""
    SELECT t.id, t.error, coalesce(t.resend_of, t.id) AS key,
        t.effects = 'idempotent' AND %(effects)s = 'idempotent'
        -- Services forget a key, most of them after a day.
        AND (SELECT created_at FROM calls WHERE id = coalesce(t.resend_of, t.id)) > now() - interval '1 day'
        -- Undoing this call would also undo the twin, which would then be on record as done.
        AND NOT EXISTS (SELECT FROM undos WHERE call_id = ANY(%(line)s)) AS can_share_key
    FROM calls t, (
        SELECT %(arguments_digest)s::bytea AS arguments_digest, %(sent_digest)s::bytea AS sent_digest,
            %(skill)s::text AS skill, %(caller)s::text AS caller, %(user_id)s::text AS user_id) c
    WHERE {_UNKNOWN_TWINS} ORDER BY t.created_at"""


async def check(queries: Queries, call: Call) -> UUID | None:
    """The earlier call whose key this one must run under, if any. Raises if there is no safe way to run."""
    if call.read_only or (call.claims and call.effects != "once"):
        return call.resend_of
    names = ("arguments_digest", "sent_digest", "skill", "caller", "user_id", "effects")
    parameters = {name: getattr(call, name) for name in names} | {"line": [*call.ancestors, call.id]}
    twins = await queries.fetch(_FIND, parameters)
    for twin in twins:
        if not (twin["can_share_key"] and Error.parse(twin["error"]).retryable):
            raise Rejection(
                Code.UNRESOLVED_OUTCOME,
                f"An earlier call of {call.skill} with these arguments may have taken effect. Do not try again: "
                "tell the user that a person must check it first.",
                call_id=str(twin["id"]),
            )
    return call.resend_of or (twins[0]["key"] if twins else None)


async def unknown_under_same_key(queries: Queries, call: Call) -> list[Call]:
    """The other calls that this one's success settles."""
    condition = (
        "(c.id = %(key)s OR c.resend_of = %(key)s) AND c.status = 'outcome_unknown' AND c.id <> %(id)s"
    )
    return await lookups.where(queries, condition, {"key": call.resend_of or call.id, "id": call.id})
