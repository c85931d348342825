"""Whether a person must agree before a call runs, and the record of what they said."""

from typing import Any

from skillyard.errors import Code, Rejection
from skillyard.manifest import conditions
from skillyard.manifest.model import Approval
from skillyard.manifest.version import SkillVersion
from skillyard.registry.catalog import Catalog
from skillyard.store.database import Queries, Transaction
from skillyard.store.records import Call

GUARDED_BY_LIVE = """
    c.claims = 0 AND EXISTS (
        SELECT FROM skill_versions v
        WHERE v.id = (
                SELECT live FROM releases WHERE skill = c.skill AND live IS NOT NULL ORDER BY revision DESC LIMIT 1)
          AND v.id <> c.version_id
          AND (v.internal AND c.parent_id IS NULL
               OR v.needs_approval AND NOT EXISTS (SELECT FROM approvals WHERE call_id = c.id)))"""
"""SQL: whether the call `c`, which has not started, may have come under a guard since it was admitted."""


async def needed(
    catalog: Catalog,
    queries: Queries,
    call: Call,
    skill: SkillVersion,
    arguments: dict[str, Any],
    seconds: float,
) -> Approval | None:
    """The rule, of the call's own version or of the live one, under which a person must be asked.

    Only a condition that is plainly false within `seconds` lets a call through.
    """
    live = await catalog.guarding(skill)
    for rule in dict.fromkeys(
        one.manifest.approval for one in (skill, live) if one and one.manifest.approval
    ):
        if rule.when and await conditions.is_false(rule.when, arguments, caller=call.caller, seconds=seconds):
            continue
        if call.resend_of and await _was_approved(queries, call):
            return None
        if call.start_by:
            raise Rejection(
                Code.FORBIDDEN,
                f"{call.skill} now needs a person's approval, and a skill with `effects: once` above it cannot "
                "wait for one. Do not try again: tell the user.",
            )
        return rule
    return None


async def _was_approved(queries: Queries, resend: Call) -> bool:
    """A resend has the one effect that a person already agreed to, if its arguments are those that they saw."""
    sql = """
        SELECT 1 FROM calls c JOIN approvals a ON a.call_id = c.id
        WHERE (c.id = %(first)s OR c.resend_of = %(first)s) AND c.arguments_digest = %(digest)s
          AND a.decision = 'approved' LIMIT 1"""
    return bool(await queries.fetch(sql, {"first": resend.resend_of, "digest": resend.arguments_digest}))


async def ask(transaction: Transaction, call: Call) -> None:
    sql = "INSERT INTO approvals (call_id, expires_at) VALUES (%(id)s, %(expires_at)s)"
    await transaction.fetch(sql, {"id": call.id, "expires_at": call.run_at})


async def was_asked(transaction: Transaction, call: Call) -> bool:
    return bool(await transaction.fetch("SELECT 1 FROM approvals WHERE call_id = %(id)s", {"id": call.id}))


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
