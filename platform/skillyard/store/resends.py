"""Queries that recognise a model's tool calls when they are sent again.

`batches` holds the batches that came with an idempotency key. `tickets` holds the MCP calls whose result has not
reached the client: `id` is the call's idempotency key, and `holder` is the MCP request that waits for it, if any.
"""

from datetime import datetime, timedelta
from uuid import UUID

from sqlalchemy import and_, bindparam, case, delete, exists, func, insert, null, or_, select, update

from skillyard.errors import Conflict
from skillyard.store.database import Queries, Row
from skillyard.store.erasures import KEY_WAS_ERASED
from skillyard.store.records import new_id
from skillyard.store.tables import batches, calls, tickets
from skillyard.store.transitions import CHANGES

_WAS_ERASED = "EXISTS (SELECT FROM erased_calls WHERE id = mark('batches', %(caller)s, %(key)s))"
_FIND_BATCH = f"""
    SELECT b.*, {_WAS_ERASED} AS was_erased
    FROM (SELECT) one LEFT JOIN batches b ON caller = %(caller)s AND idempotency_key = %(key)s"""
_ADD_BATCH = f"""
    INSERT INTO batches (id, caller, idempotency_key, fingerprint, request_id)
    SELECT %(id)s, %(caller)s::text, %(key)s::text, %(fingerprint)s, %(request_id)s WHERE NOT {_WAS_ERASED}
    -- A change that changes nothing, so that the row of an earlier sending is returned.
    ON CONFLICT (caller, idempotency_key) DO UPDATE SET caller = batches.caller RETURNING *"""
_KEEP_REFUSALS = (
    update(batches)
    .where(batches.c.id == bindparam("id"), batches.c.refusals.is_(None))
    .values(refusals=bindparam("refusals"))
)

_OF_TICKET = and_(calls.c.caller == tickets.c.caller, calls.c.idempotency_key == tickets.c.id)
_TICKETS = select(tickets.c.id).outerjoin_from(tickets, calls, _OF_TICKET).correlate(None)
_LAST_ACTIVE = case(
    (calls.c.id.is_(None), tickets.c.taken_at), else_=func.coalesce(calls.c.finished_at, func.now())
)
_IS_RECENT = func.now() - _LAST_ACTIVE < timedelta(minutes=15)
_JOINABLE = _TICKETS.where(
    tickets.c.digest == bindparam("digest"),
    _IS_RECENT,
    calls.c.read_only.is_not(True),
    calls.c.status.is_distinct_from("cancelled"),
).limit(1)
_FIND_TICKET = _JOINABLE.add_columns(func.now().label("now"))
_CHOSEN = (
    _JOINABLE.add_columns(calls.c.id.is_not(None).label("has_call"))
    .where(or_(tickets.c.holder.is_(None), tickets.c.taken_at < bindparam("before")))
    .order_by(tickets.c.holder.is_not(None), tickets.c.taken_at)
    .with_for_update(of=tickets)
    .cte()
)
_TAKE_OVER = (
    update(tickets)
    .where(tickets.c.id == _CHOSEN.c.id)
    .values(holder=bindparam("holder"), taken_at=func.now())
    .returning(tickets.c.id, _CHOSEN.c.has_call)
)
_ADD_TICKET = insert(tickets).values({name: bindparam(name) for name in ("id", "caller", "digest", "holder")})
_own = tickets.alias()
_DELETE_TICKET = delete(tickets).where(
    tickets.c.id.in_(
        [
            bindparam("id"),
            select(calls.c.idempotency_key).where(calls.c.id == bindparam("call")).scalar_subquery(),
        ]
    ),
    exists().where(_own.c.id == bindparam("id"), _own.c.holder == bindparam("holder")),
)


async def find_batch(queries: Queries, caller: str, key: str) -> Row | None:
    [row] = await queries.fetch(_FIND_BATCH, {"caller": caller, "key": key})
    if row["was_erased"]:
        raise Conflict(KEY_WAS_ERASED)
    return row if row["id"] else None


async def add_batch(queries: Queries, caller: str, key: str, fingerprint: bytes, request_id: UUID) -> Row:
    """If the key is taken, this gives the batch that has it."""
    batch = {
        "id": new_id(),
        "caller": caller,
        "key": key,
        "fingerprint": fingerprint,
        "request_id": request_id,
    }
    if (row := await queries.fetch_one(_ADD_BATCH, batch)) is None:
        raise Conflict(KEY_WAS_ERASED)
    return row


async def keep_refusals(queries: Queries, batch_id: UUID, refusals: str) -> None:
    await queries.fetch(_KEEP_REFUSALS, {"id": batch_id, "refusals": refusals})


async def find_ticket(queries: Queries, digest: bytes) -> Row | None:
    """Any ticket that the same call could take over, with the database's clock as `now`."""
    return await queries.fetch_one(_FIND_TICKET, {"digest": digest})


async def take_over_ticket(queries: Queries, digest: bytes, holder: bytes, before: datetime) -> Row | None:
    """Takes a ticket that nobody holds or, failing that, one that has been held since `before`."""
    return await queries.fetch_one(_TAKE_OVER, {"digest": digest, "holder": holder, "before": before})


async def add_ticket(queries: Queries, caller: str, digest: bytes, holder: bytes) -> str:
    ticket_id = f"ticket:{new_id()}"
    await queries.fetch(_ADD_TICKET, {"id": ticket_id, "caller": caller, "digest": digest, "holder": holder})
    return ticket_id


async def delete_ticket(queries: Queries, ticket_id: str, holder: bytes, call_id: UUID | None) -> None:
    """If `holder` still holds the ticket, deletes it and that of the call, which may be an earlier one."""
    await queries.fetch(_DELETE_TICKET, {"id": ticket_id, "holder": holder, "call": call_id})


async def release_ticket(queries: Queries, holder: bytes) -> bool:
    """False if `holder` held none."""
    statement = update(tickets).where(tickets.c.holder == holder).values(holder=null())
    return bool(await queries.fetch(statement.returning(tickets.c.id)))


async def open_call_held_by(queries: Queries, holder: bytes) -> Row | None:
    held = select(calls.c.id).join(tickets, _OF_TICKET).where(tickets.c.holder == holder)
    return await queries.fetch_one(held.where(calls.c.finished_at.is_(None)))


async def delete_old_tickets(queries: Queries) -> None:
    await queries.fetch(delete(tickets).where(tickets.c.id.in_(_TICKETS.where(~_IS_RECENT))))


async def relay(queries: Queries, name: UUID, text: str) -> None:
    """Hands a short text to the orchestrator that watches `name`, wherever that is. Nothing is stored."""
    await queries.fetch(f"SELECT pg_notify('{CHANGES}', %(payload)s)", {"payload": f"{name}{text}"})
