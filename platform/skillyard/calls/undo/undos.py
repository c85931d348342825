"""The steps that can be undone: how, with which share of the budget, and whether they have been."""

import json
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any
from uuid import UUID

from skillyard.calls.submissions import Submission
from skillyard.common import offload
from skillyard.common.scrubbing import MASK, Scrubber, Sealed
from skillyard.errors import Invalid
from skillyard.manifest.schemas.nodes import spell
from skillyard.manifest.version import SkillVersion
from skillyard.registry.catalog import Resolved
from skillyard.sdk.jsonvalues import dumps, require_size
from skillyard.sdk.undo import Plan
from skillyard.store import values
from skillyard.store.database import Queries, Row, Transaction
from skillyard.store.records import Call, Error, Outcome

MAX_STEPS_LISTED = 100


@dataclass(frozen=True, slots=True)
class Reservation:
    plan: Sealed
    units: int


@dataclass(frozen=True, slots=True)
class Step:
    """A step that succeeded, and names an undo."""

    id: UUID
    skill: str
    undo_skill: str
    undone: bool
    undone_by: str | None  # the person who did it in place of its undo
    undo_id: UUID | None
    undo_status: str | None


def extent(resolved: Resolved) -> tuple[int, int]:
    """The calls and the levels that a skill takes if each of its steps or `uses`, and theirs, runs once."""
    by_name = {skill.name: skill for skill in resolved.reach}

    @cache
    def below(skill: SkillVersion) -> tuple[int, int]:
        names = (use.partition("@")[0] for use in skill.manifest.execute.derived_uses or skill.manifest.uses)
        children = [below(by_name[name]) for name in names if name in by_name]
        children += [(1, 1)] * len(skill.manifest.execute.parts)
        return 1 + sum(calls for calls, _ in children), 1 + max((deep for _, deep in children), default=0)

    return below(resolved.skill)


async def reserve(transaction: Transaction, step: Call, plan: Plan, reservation: Reservation) -> None:
    """The request was charged for the units when the step was admitted."""
    sql = """
        INSERT INTO undos (call_id, parent_id, skill, plan, reserved)
        VALUES (%(id)s, %(parent_id)s, %(skill)s, %(plan)s, %(units)s)"""
    names = {"id": step.id, "parent_id": step.parent_id, "skill": plan["skill"]}
    await transaction.fetch(sql, {**names, "plan": reservation.plan.text(), "units": reservation.units})


async def draw(transaction: Transaction, call: Call) -> None:
    """Hand a reserved unit, if one is left, to this transaction's admission of a call that undoes."""
    sql = """
        WITH drawn AS (
            UPDATE undos SET reserved = reserved - 1 WHERE call_id = %(step)s AND reserved > 0 RETURNING 1)
        UPDATE requests SET calls_reserved = calls_reserved - 1 FROM drawn WHERE id = %(request_id)s"""
    await transaction.fetch(sql, {"step": call.undoes, "request_id": call.request_id})


async def release(transaction: Transaction, parent: Call, step: Call | None = None) -> None:
    """Give back the units of one step, or of all, and forget plans that will not be needed."""
    sql = """
        WITH held AS (
            SELECT call_id, reserved FROM undos
            WHERE parent_id = %(parent)s AND call_id = coalesce(%(step)s, call_id) FOR UPDATE
        ), freed AS (
            UPDATE undos SET reserved = 0, plan = NULL FROM held WHERE undos.call_id = held.call_id
        )
        UPDATE requests SET calls_reserved = calls_reserved - (SELECT coalesce(sum(reserved), 0) FROM held)
        WHERE id = %(request_id)s"""
    parameters = {"parent": parent.id, "step": step and step.id, "request_id": parent.request_id}
    await transaction.fetch(sql, parameters)


async def any_under(queries: Queries, parent: Call) -> bool:
    sql = "SELECT 1 FROM undos WHERE parent_id = %(id)s LIMIT 1"
    return await queries.fetch_one(sql, {"id": parent.id}) is not None


async def finished_steps(queries: Queries, parent: Call) -> list[Step]:
    """The one that finished last comes first. Those whose undo has succeeded are noted as undone."""
    sql = """
        WITH steps AS (
            SELECT s.id, s.skill, u.skill AS undo_skill, u.undone_by, c.id AS undo_id, c.status AS undo_status,
                u.undone OR coalesce(c.status = 'succeeded', false) AS undone, s.finished_at
            FROM undos u JOIN calls s ON s.id = u.call_id
            LEFT JOIN calls c ON c.parent_id = u.parent_id AND c.undoes = s.id
            WHERE u.parent_id = %(id)s AND s.status = 'succeeded'
        ), noted AS (
            UPDATE undos SET undone = true FROM steps WHERE call_id = steps.id AND steps.undone AND NOT undos.undone
        )
        SELECT id, skill, undo_skill, undone, undone_by, undo_id, undo_status FROM steps
        ORDER BY finished_at DESC, id DESC"""
    return [Step(**row) for row in await queries.fetch(sql, {"id": parent.id})]


async def mark_undone_by(transaction: Transaction, step: Step, person: str) -> None:
    sql = "UPDATE undos SET undone = true, undone_by = %(person)s WHERE call_id = %(id)s"
    await transaction.fetch(sql, {"id": step.id, "person": person})


async def plan_of(queries: Queries, step: Step) -> Row:
    """What `submission_for` needs. It is read under the parent's lock, while the plan is sure to be there."""
    sql = """
        SELECT plan, original_arguments, CASE WHEN original_arguments IS NOT NULL THEN arguments END AS arguments
        FROM undos JOIN calls ON id = call_id LEFT JOIN approvals USING (call_id) WHERE call_id = %(id)s"""
    [row] = await queries.fetch(sql, {"id": step.id})
    return row


async def submission_for(
    queries: Queries, step: Call, row: Row, max_bytes: int
) -> tuple[Submission, Scrubber]:
    """The call that undoes a step, with the step's result put into its arguments."""
    sealed = Sealed.parse(row["plan"])
    plan: Plan = json.loads(sealed.arguments)
    submission = Submission(skill=plan["skill"], arguments=None, undoes=step.id)
    if row["original_arguments"] and (name := _outdated(plan, row["original_arguments"], row["arguments"])):
        submission.problem = (
            f"An approver edited the arguments of {step.skill} after this undo's {name} was fixed, "
            "so it may not reverse what was done."
        )
    elif not plan["from_result"]:
        submission.arguments = plan["arguments"]
    else:
        try:
            filled = await values.from_result(queries, step, partial(_filled, plan, step.skill, max_bytes))
            submission.arguments = json.loads(filled)
        except Invalid as problem:
            submission.problem = f"{problem}."
        except offload.Stopped as stop:
            submission.problem = f"The result of {step.skill} could not be read: {stop}."
    return submission, Scrubber(sealed.values)


def _filled(plan: Plan, skill: str, max_bytes: int, stored: bytes) -> str:
    result = json.loads(stored)
    for place, path in plan["from_result"]:
        try:
            _follow(plan["arguments"], place[:-1])[place[-1]] = _follow(result, path)
        except (LookupError, TypeError):
            raise Invalid(f"The result of {skill} has no {spell(tuple(path))} to undo it by") from None
    require_size(text := dumps(plan["arguments"]), "arguments", max_bytes)
    return text


def seal(plan: Plan, secrets: Scrubber) -> Sealed:
    return Sealed(dumps(plan), secrets.values)


def reported(outcome: Outcome, steps: list[Step], trouble: str = "") -> Outcome:
    """The outcome, saying what was undone and what was not."""
    if outcome.error is None or not (steps or trouble):
        return outcome
    sentences = [outcome.error.message, trouble]
    for undone, heading in ((True, "Undone"), (False, "Not undone")):
        if names := dict.fromkeys(step.skill for step in steps if step.undone == undone):
            sentences.append(f"{heading}: {', '.join(names)}.")
    listed = [
        {
            "id": str(step.id),
            "skill": step.skill,
            "undone": step.undone,
            "undo_id": step.undo_id and str(step.undo_id),
            "undone_by": step.undone_by,
        }
        for step in steps[:MAX_STEPS_LISTED]
    ]
    details = {**outcome.error.details, "undo": listed}
    message = " ".join(filter(None, sentences))
    return replace(outcome, error=Error(outcome.error.code, message, outcome.error.retryable, details))


def _outdated(plan: Plan, asked_text: str, approved_text: str) -> str | None:
    """An argument of the undo that may have been worked out from a value that the approver then changed."""
    asked, approved = json.loads(asked_text), json.loads(approved_text)
    if asked == approved and MASK not in approved_text:
        return None
    from_result = [place for place, _ in plan["from_result"]]
    for name, value in plan["arguments"].items():
        is_kept = name in approved and approved[name] == asked.get(name) == value
        if not (is_kept or [name] in from_result):
            return name
    return None


def _follow(value: Any, path: list[str | int]) -> Any:
    for key in path:
        if isinstance(value, str):
            raise TypeError
        value = value[key]
    return value
