"""The routing log: each search, the calls that name it, and feedback on it."""

from collections.abc import Collection
from uuid import UUID, uuid4

from skillyard.auth.keys import Key
from skillyard.errors import Invalid, NotFound
from skillyard.sdk.jsonvalues import dumps, shorten, storable
from skillyard.search.audience import Audience
from skillyard.search.selection import Selection
from skillyard.store.database import Database, Row

_OWN = "(%(caller)s::text IS NULL OR caller = %(caller)s)"


def visible_to(key: Key) -> str | None:
    """The caller whose routes the key may read, or None for all. They hold users' messages."""
    return None if key.is_admin else key.caller


async def record(
    database: Database, audience: Audience, selection: Selection, offered: Collection[str]
) -> UUID:
    """`offered` is what was left of the selection once it had been fitted to a budget."""
    sql = """
        INSERT INTO routes (id, caller, session_id, request_id, user_id, query, mode, offered, candidates)
        VALUES (%(id)s, %(caller)s, %(session_id)s, %(request_id)s, %(user_id)s, %(query)s, %(mode)s,
                %(offered)s, %(candidates)s)"""
    route_id, candidates = uuid4(), [found.summary for found in selection.found]
    parameters = {
        "id": route_id,
        "caller": audience.key.caller,
        "session_id": audience.session_id,
        "request_id": audience.request_id,
        "user_id": audience.user_id,
        "query": selection.query,
        "mode": selection.mode,
        "offered": [one["skill"] for one in candidates if one["skill"] in offered],
        "candidates": dumps(candidates),
    }
    await database.fetch(sql, parameters)
    return route_id


async def link(database: Database, key: Key, route_id: UUID, call_id: UUID) -> None:
    """A route that is gone, or is another caller's, is ignored: it is no reason to fail a call."""
    sql = """
        INSERT INTO route_calls (call_id, route_id)
        SELECT %(call_id)s, id
        FROM (SELECT id FROM routes WHERE id = %(id)s AND caller = %(caller)s FOR KEY SHARE) route
        ON CONFLICT DO NOTHING"""
    await database.fetch(sql, {"id": route_id, "caller": key.caller, "call_id": call_id})


async def get(database: Database, key: Key, route_id: UUID) -> Row:
    sql = f"SELECT * FROM history.routes WHERE id = %(id)s AND {_OWN}"
    if row := await database.fetch_one(sql, {"id": route_id, "caller": visible_to(key)}):
        return row
    raise NotFound(f"There is no route {route_id}. GET /v1/tools?query= gives a route_id.")


async def recent(database: Database, key: Key, limit: int, before: UUID | None, confirmed: bool) -> list[Row]:
    """Newest first. Confirmed ones are those whose feedback says which skills were right."""
    sql = f"""
        SELECT * FROM history.routes WHERE id = ANY(ARRAY(
            SELECT id FROM routes WHERE {_OWN} AND (NOT %(confirmed)s OR expected IS NOT NULL)
                AND (%(before)s::uuid IS NULL
                    OR (created_at, id) < (SELECT created_at, id FROM routes WHERE id = %(before)s))
            ORDER BY created_at DESC, id DESC LIMIT %(limit)s))
        ORDER BY created_at DESC, id DESC"""
    parameters = {"caller": visible_to(key), "limit": limit, "before": before, "confirmed": confirmed}
    return await database.fetch(sql, parameters)


async def give_feedback(
    database: Database,
    key: Key,
    route_id: UUID,
    correct: bool,
    expected: list[str] | None,
    comment: str | None,
) -> Row:
    """Replaces any earlier feedback. A correct route's right skills are, unless named, those it called."""
    route = await get(database, key, route_id)
    if not expected and correct:
        expected = [name for name in route["called"] if name in route["offered"]] or None
    sql = "SELECT DISTINCT skill AS name FROM skill_versions WHERE skill = ANY(%(names)s) AND NOT internal"
    rows = await database.fetch(sql, {"names": expected})
    if unknown := set(expected or ()) - {row["name"] for row in rows}:
        raise Invalid(f"expected: there is no skill named {shorten(min(unknown), 64)!r}.")
    sql = """
        UPDATE routes SET correct = %(correct)s, expected = %(expected)s, comment = %(comment)s, feedback_at = now()
        WHERE id = %(id)s"""
    said = {
        "expected": list(dict.fromkeys(expected)) if expected else None,
        "comment": comment and storable(comment),
    }
    await database.fetch(sql, {"id": route_id, "correct": correct, **said})
    return await get(database, key, route_id)
