"""The routing log: each search, the calls that followed it, feedback on it, and a report on them all."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any
from uuid import UUID, uuid4

from skillyard.auth.keys import Key
from skillyard.errors import Invalid, NotFound
from skillyard.sdk.jsonvalues import dumps, shorten, storable
from skillyard.search.selection import SearchContext, Selection
from skillyard.store.database import Database, Queries, Row

_OWN = "(%(caller)s::text IS NULL OR caller = %(caller)s)"


def visible_to(key: Key) -> str | None:
    """The caller whose routes the key may read, or None for all. They hold users' messages."""
    return None if key.is_admin else key.caller


async def record(
    database: Database, audience: SearchContext, selection: Selection, offered: Collection[str]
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


MOST_ROUTES = 5_000


async def routing_report(
    database: Queries, *, caller: str | None = None, days: float = 7, limit: int = 20, most: int = MOST_ROUTES
) -> dict[str, Any]:
    """Over the latest `most` routes of those days, one caller's or all. Each list has the worst first."""
    sql = f"""
        SELECT id, query, mode, offered, called, correct, expected, created_at FROM history.routes
        WHERE id = ANY(ARRAY(
            SELECT id FROM routes
            WHERE created_at > now() - %(days)s * interval '1 day'
                {"" if caller is None else "AND caller = %(caller)s"}
            ORDER BY created_at DESC LIMIT %(most)s))
        ORDER BY created_at DESC"""
    routes = await database.fetch(sql, {"caller": caller, "days": float(days), "most": most})
    return {
        "routes": len(routes),
        "since": routes[-1]["created_at"] if routes else None,
        "led_to_a_call": sum(bool(route["called"]) for route in routes),
        "lexical": sum(route["mode"] == "lexical" for route in routes),
        "correct": sum(route["correct"] is True for route in routes),
        "incorrect": sum(route["correct"] is False for route in routes),
        "never_chosen": _never_chosen(routes)[:limit],
        "no_call": _no_call(routes)[:limit],
        "confused": _confused(routes)[:limit],
    }


def _never_chosen(routes: list[Row]) -> list[Row]:
    chosen = {name for route in routes for name in route["called"]}
    offered = Counter(name for route in routes for name in route["offered"] if name not in chosen)
    first = Counter(name for route in routes for name in route["offered"][:1])
    return [
        {"skill": name, "offered": count, "ranked_first": first[name]}
        for name, count in offered.most_common()
    ]


def _no_call(routes: list[Row]) -> list[Row]:
    alike: defaultdict[str, list[Row]] = defaultdict(list)
    for route in routes:
        if not route["called"] and not route["correct"]:
            alike[" ".join(route["query"].casefold().split())].append(route)
    return [
        {
            "query": same[0]["query"],
            "count": len(same),
            "offered": same[0]["offered"],
            "route_id": same[0]["id"],
        }
        for same in sorted(alike.values(), key=len, reverse=True)
    ]


def _confused(routes: list[Row]) -> list[Row]:
    pairs: defaultdict[tuple[str, str], list[Row]] = defaultdict(list)
    for route in routes:
        for pair in _mix_ups(route):
            pairs[pair].append(route)
    return [
        {"wanted": wanted, "instead": instead, "count": len(same), "query": same[0]["query"]}
        for (wanted, instead), same in sorted(pairs.items(), key=lambda item: -len(item[1]))
    ]


def _mix_ups(route: Row) -> Iterator[tuple[str, str]]:
    """The skill that was wanted, and one that was called or ranked first in its place."""
    called = list(dict.fromkeys(route["called"]))
    if route["expected"]:
        wanted = route["expected"]
        wrong = [name for name in called if name not in wanted]
    else:
        wanted = (
            [name for name in called if name in route["offered"]] if route["correct"] is not False else []
        )
        wrong = []
    if wanted:
        missed = next((name for name in wanted if name not in called), wanted[0])
        for name in wrong or [name for name in route["offered"][:1] if name not in wanted]:
            yield missed, name
