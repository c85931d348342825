"""Who was asked to approve a call, and what they said."""

from sqlalchemy import func, select, update

from skillyard.store.database import Queries, Transaction
from skillyard.store.lookups import c
from skillyard.store.records import Call
from skillyard.store.statements import insert_of
from skillyard.store.tables import approvals

_ASK = insert_of(approvals, "call_id", "expires_at")

HAS_DONE_NOTHING = """
    (c.claims = 0 OR NOT (c.cut_off OR c.resuming OR EXISTS (SELECT FROM calls d WHERE d.parent_id = c.id)))"""
"""SQL: whether the call `c` has had no attempt that may have acted. One that failed to load has not."""

GUARDED_BY_LIVE = f"""
    {HAS_DONE_NOTHING} AND EXISTS (
        SELECT FROM skill_versions v
        WHERE v.id = (
                SELECT live FROM releases WHERE skill = c.skill AND live IS NOT NULL ORDER BY revision DESC LIMIT 1)
          AND v.id <> c.version_id
          AND (v.internal AND c.parent_id IS NULL
               OR v.needs_approval AND NOT EXISTS (SELECT FROM approvals WHERE call_id = c.id)))"""
"""SQL: whether the call `c` may have come under a guard since it was admitted."""


async def is_guarded_by_live(queries: Queries, call: Call) -> bool:
    return bool(
        await queries.fetch(f"SELECT 1 FROM calls c WHERE id = %(id)s AND {GUARDED_BY_LIVE}", {"id": call.id})
    )


async def covers_resend(queries: Queries, resend: Call) -> bool:
    """Whether a person approved these same arguments under the same idempotency key."""
    same_key = (c.id == resend.resend_of) | (c.resend_of == resend.resend_of)
    approved = select(c.id).where(approvals.c.call_id == c.id, approvals.c.decision == "approved")
    return bool(await queries.fetch(approved.where(same_key, c.arguments_digest == resend.arguments_digest)))


async def ask(transaction: Transaction, call: Call) -> None:
    await transaction.fetch(_ASK, {"call_id": call.id, "expires_at": call.run_at})


async def record(transaction: Transaction, call: Call, decision: str, **columns: str | None) -> None:
    """Only the first decision stands."""
    undecided = update(approvals).where(approvals.c.call_id == call.id, approvals.c.decision.is_(None))
    await transaction.fetch(undecided.values(decision=decision, decided_at=func.now(), **columns))
