"""What the routing log says about descriptions that need work."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from skillyard.store.database import Queries, Row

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
