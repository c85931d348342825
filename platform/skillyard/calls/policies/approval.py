"""Whether a person must agree before a call runs, and the record of what they said."""

from typing import Any

from skillyard.calls.records import Call
from skillyard.registry import conditions
from skillyard.registry.manifest import Approval
from skillyard.store.database import Transaction


async def is_needed(approval: Approval, call: Call, arguments: dict[str, Any], seconds: float) -> bool:
    """Only a condition that is plainly false within `seconds` lets a call through."""
    return approval.when is None or not await conditions.is_false(
        approval.when, arguments, caller=call.caller, seconds=seconds
    )


async def ask(transaction: Transaction, call: Call) -> None:
    sql = "INSERT INTO approvals (call_id, expires_at) VALUES (%(id)s, %(expires_at)s)"
    await transaction.fetch(sql, {"id": call.id, "expires_at": call.run_at})


async def record(
    transaction: Transaction,
    call: Call,
    decision: str,
    *,
    by: str | None = None,
    reason: str | None = None,
    original_arguments: str | None = None,
) -> None:
    """Only the first decision stands."""
    sql = """
        UPDATE approvals SET decision = %(decision)s, decided_by = %(by)s, decided_at = now(),
            reason = %(reason)s, original_arguments = %(original)s
        WHERE call_id = %(id)s AND decision IS NULL"""
    parameters = {"id": call.id, "decision": decision, "by": by, "reason": reason}
    await transaction.fetch(sql, {**parameters, "original": original_arguments})
