"""Finding calls by any mix of filters, at a cost that does not grow with the history."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal
from uuid import UUID

from pydantic import BaseModel

from skillyard.auth.keys import Key
from skillyard.errors import Code
from skillyard.protocols.http.bodies import Label
from skillyard.sdk.statuses import Status
from skillyard.store import lookups
from skillyard.store.database import Database
from skillyard.store.records import Call

MOST_EXAMINED = 5000
# The condition of the `calls_in_trouble` indexes. A flaky skill's calls often succeed in the end.
TROUBLE = "(attempts > 1 OR status IN ('failed', 'outcome_unknown'))"


class Filters(BaseModel):
    skill: Label | None = None
    version: Label | None = None
    status: Status | Literal["trouble"] | None = None
    error_code: Code | None = None
    user_id: Label | None = None
    session_id: UUID | None = None
    request_id: UUID | None = None
    until: datetime | None = None


@dataclass(frozen=True, slots=True)
class Found:
    calls: list[Call]
    older: UUID | None  # where the next page begins
    searched_to: datetime | None  # set if the search stopped before it had a page


async def search(
    database: Database, key: Key, filters: Filters, limit: int, before: UUID | None = None
) -> Found:
    """Newest first. One index gives candidates, and only so many are held against the other filters."""
    values = filters.model_dump(exclude_none=True, exclude={"until"}) | (
        {} if lookups.sees_all(key) else {"caller": key.caller}
    )
    if filters.until:
        before = min(filter(None, (before, _first_id_after(filters.until))))
    conditions = _conditions(values)
    indexed = [conditions.pop(name) for name in _best_index(values)] + ["id < %(before)s"] * bool(before)
    values |= {"before": before}
    candidates = f"FROM calls WHERE {_all(indexed)} ORDER BY id DESC"
    ids = f"""
        SELECT id FROM (SELECT * {candidates} LIMIT {MOST_EXAMINED}) candidates
        WHERE {_all(list(conditions.values()))} ORDER BY id DESC LIMIT {limit + 1}"""
    calls = await lookups.where(database, f"c.id = ANY(ARRAY({ids}))", values)
    calls.sort(key=lambda call: call.id, reverse=True)
    if len(calls) > limit:
        return Found(calls[:limit], calls[limit - 1].id, None)
    last = f"SELECT id, created_at {candidates} OFFSET {MOST_EXAMINED - 1} LIMIT 1"
    if conditions and (horizon := await database.fetch_one(last, values)):
        return Found(calls, horizon["id"], horizon["created_at"])
    return Found(calls, None, None)


def _conditions(values: dict[str, Any]) -> dict[str, str]:
    conditions = {name: f"{name} = %({name})s" for name in values}
    if status := values.get("status"):
        # Spelled out, because a plan for any status could not use a partial index.
        conditions["status"] = TROUBLE if status == "trouble" else f"status = '{Status(status)}'"
    return conditions


def _best_index(values: dict[str, Any]) -> list[str]:
    status = values.get("status")
    choices = [["request_id"], ["session_id"], ["user_id"]]
    if status == "trouble":
        choices.append(["status", "skill"])
    if status != Status.SUCCEEDED:
        choices.append(["status"])
    choices += [["skill"], ["caller"]]
    return next((names for names in choices if all(name in values for name in names)), [])


def _all(conditions: list[str]) -> str:
    return " AND ".join(conditions) or "true"


def _first_id_after(moment: datetime) -> UUID:
    """An id begins with its time in milliseconds."""
    seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return UUID(int=max(0, int(seconds * 1000) + 1) << 80)
