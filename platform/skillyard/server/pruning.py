"""Deletes old history in short transactions, and nothing that running work or a guard still depends on."""

from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from uuid import UUID

from skillyard.errors import Invalid
from skillyard.store.database import Database, Row

BATCH = 200
# A caller may still be collecting a result.
LEAST_AGE = timedelta(minutes=1)
# Whatever the age: a conversation may go on, and a resent call must find its first outcome.
GRACE = timedelta(days=1)
STATISTICS_KEPT = timedelta(days=400)


@dataclass(frozen=True, slots=True)
class _Kind:
    """The rows `t` of `table` whose `stamp` is before the cutoff, and that are `unused`."""

    table: str
    unused: str
    stamp: str = "created_at"
    # SQL that runs along with the deletion, over the ids that are `gone`, and what its rows count as.
    # Foreign keys take everything else along.
    besides: str = "TABLE gone"
    besides_name: str | None = None


# A request that was made along with its call has that call's stamp. Any other was opened to be used again.
_FINISHED_REQUEST = """
    coalesce((
        SELECT bool_and(
                coalesce(c.finished_at < %(cutoff)s, false) AND c.status <> 'outcome_unknown'
                AND coalesce(c.stops_by < now(), true)
                AND NOT (c.limited AND EXISTS (
                    SELECT FROM rate_turns r, skill_versions v
                    WHERE r.call_id = c.id AND v.id = c.version_id AND r.at > now() - make_interval(
                        secs => (history.as_jsonb(v.manifest) #>> '{rate_limit,per_seconds}')::float8))))
            AND (max(c.finished_at) < %(grace)s OR bool_and(
                c.session_id IS NULL AND (c.idempotency_key IS NULL OR c.read_only)
                AND (c.parent_id IS NOT NULL OR c.created_at = t.created_at)))
        FROM calls c WHERE c.request_id = t.id HAVING count(*) > 0
    ), t.created_at < %(grace)s)"""

# A session is idle once its requests and searches have been pruned.
_IDLE_SESSION = """
    t.created_at < %(grace)s AND NOT EXISTS (SELECT FROM requests WHERE session_id = t.id)
    AND NOT EXISTS (SELECT FROM routes WHERE coalesce(session_id, request_id) = t.id)"""

_DELIVERED_ALERT = "NOT EXISTS (SELECT FROM outbox WHERE alert_id = t.id AND due_at IS NOT NULL)"

_ITS_CALLS = "SELECT 1 FROM calls WHERE request_id = ANY(ARRAY(TABLE gone))"
_ITS_MEMORIES = "DELETE FROM memories WHERE owner = ANY(ARRAY(SELECT 'session:' || id FROM gone)) RETURNING 1"

_KINDS = (
    _Kind("requests", _FINISHED_REQUEST, besides=_ITS_CALLS, besides_name="calls"),
    _Kind("routes", "t.created_at < %(grace)s OR t.session_id IS NULL"),
    _Kind("sessions", _IDLE_SESSION, besides=_ITS_MEMORIES, besides_name="memories"),
    _Kind("alerts", _DELIVERED_ALERT, stamp="recovered_at"),
)


async def prune(database: Database, age: timedelta) -> dict[str, int]:
    """How many of each thing it deleted. Rows that someone holds are left for the next time."""
    deleted = Counter(dict.fromkeys(("requests", "calls", "routes", "sessions", "memories", "alerts"), 0))
    limits = await _limits(database, age)
    for kind in _KINDS:
        after: Row | None = {"at": datetime.min.replace(tzinfo=UTC), "id": UUID(int=0)}
        while after:
            after = await _delete_batch(database, kind, limits | after, deleted)
    await _drop_old_statistics(database, max(age, STATISTICS_KEPT))
    return dict(deleted)


async def _limits(database: Database, age: timedelta) -> Row:
    if age < LEAST_AGE:
        raise Invalid("The age must be at least 1m: a caller may still be collecting a result.")
    sql = "SELECT now() - %(age)s AS cutoff, now() - %(grace)s AS grace"
    [limits] = await database.fetch(sql, {"age": age, "grace": GRACE})
    return limits


async def _delete_batch(
    database: Database, kind: _Kind, parameters: Row, deleted: Counter[str]
) -> Row | None:
    """Gives the place from which to go on."""
    page = f"""
        SELECT {kind.stamp} AS at, id FROM {kind.table}
        WHERE {kind.stamp} < %(cutoff)s AND {kind.stamp} >= %(at)s AND ({kind.stamp}, id) > (%(at)s, %(id)s)
        ORDER BY {kind.stamp}, id LIMIT {BATCH}"""
    if not (rows := await database.fetch(page, parameters)):
        return None
    chosen = f"FROM {kind.table} t WHERE id = ANY(%(ids)s) AND ({kind.unused})"
    async with database.transaction() as transaction:
        # Admitting a call locks its request. So once we hold one, the next statement misses none of its calls.
        held = await transaction.fetch(
            f"SELECT id {chosen} FOR UPDATE SKIP LOCKED", {**parameters, "ids": [row["id"] for row in rows]}
        )
        sql = f"""
            WITH gone AS (DELETE {chosen} RETURNING id), besides AS ({kind.besides})
            SELECT (SELECT count(*) FROM gone) AS own, (SELECT count(*) FROM besides) AS besides"""
        [counts] = await transaction.fetch(sql, {**parameters, "ids": [row["id"] for row in held]})
    deleted[kind.table] += counts["own"]
    if kind.besides_name:
        deleted[kind.besides_name] += counts["besides"]
    return rows[-1]


async def _drop_old_statistics(database: Database, age: timedelta) -> None:
    sql = """
        DELETE FROM tallies WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM tallies WHERE grain IN ('hour', 'day') AND at < date_trunc('day', now() - %(age)s)
            LIMIT 5000 FOR UPDATE SKIP LOCKED))
        RETURNING 1"""
    while await database.fetch(sql, {"age": age}):
        pass
